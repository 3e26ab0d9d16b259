"""What `lifecycle.py` may know about a pod, other than its state. The reconciler fills it in."""

import math
from datetime import datetime
from typing import NamedTuple

from vknode.backend.capabilities import Capabilities
from vknode.backend.published import time_from
from vknode.contract.pod import Pod
from vknode.kube.objects import Object, container_statuses_of, is_terminal
from vknode.podspec.edits import is_edited
from vknode.system.clock import Now

_USUAL_GRACE = 30


class Situation(NamedTuple):
    """These are the facts around one step of a pod."""

    manifest: Object
    """This is the pod as it was last seen, which may be before its deletion."""
    in_api: bool
    capabilities: Capabilities
    provider_ready: bool
    """If True, the ping succeeds, and the runs of an earlier agent have been asked about."""
    outage: str
    """This says why the ping fails, if it does."""
    busy: bool
    """If True, a call of the runner for this pod has yet to be answered."""
    refresh_at: float
    """At this time the pod's tokens, ConfigMaps or Secrets should be read again."""
    draining: bool = False
    """If True, the agent is about to stop, and so begins no start."""
    preempted: bool = False
    """If True, the pod must end, to make room for a critical one."""

    @property
    def deleted(self) -> bool:
        """Say whether the pod's deletion has been asked for, or has happened."""
        return not self.in_api or "deletionTimestamp" in self.manifest["metadata"]

    @property
    def terminal(self) -> bool:
        """Say whether the published phase is Succeeded or Failed."""
        return is_terminal(self.manifest)

    @property
    def grace(self) -> float:
        """Return the grace period that the pod would get if it were stopped now."""
        if not self.in_api:
            return self.capabilities.least_grace
        own = self.manifest["spec"].get("terminationGracePeriodSeconds", _USUAL_GRACE)
        grace = self.manifest["metadata"].get("deletionGracePeriodSeconds", own)
        return max(float(grace), self.capabilities.least_grace)

    @property
    def running_since(self) -> datetime | None:
        """Return when the current run began, if the published status shows it as running."""
        times = []
        for status in container_statuses_of(self.manifest).values():
            running = status["state"].get("running", {})
            began = time_from(running.get("startedAt"))
            if began:
                times.append(began)
        return min(times, default=None)

    def time_left(self, now: Now) -> float:
        """Return the seconds until `activeDeadlineSeconds` is reached."""
        limit = self.manifest["spec"].get("activeDeadlineSeconds")
        started = self.manifest["status"].get("startTime")
        if not (limit and started) or self.terminal:
            return math.inf
        age = now.wall - datetime.fromisoformat(started)
        return float(limit) - age.total_seconds()

    def must_end(self, now: Now) -> bool:
        """Say whether the pod may no longer run, for whatever reason."""
        return self.deleted or self.terminal or self.preempted or self.time_left(now) <= 0

    def edited_since(self, given: Pod | None) -> bool:
        """Say whether a user has edited the pod since it was `given`. None counts as edited."""
        return given is None or is_edited(given.manifest, self.manifest)
