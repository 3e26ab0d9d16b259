"""What the lifecycle may know about a pod, other than its state."""

import math
from dataclasses import dataclass
from datetime import datetime

from vknode.clock import Now
from vknode.contract.pod import Pod
from vknode.contract.provider import Provider
from vknode.kube.objects import Object, is_terminal
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.containers import LEAST_GRACE


@dataclass(frozen=True, kw_only=True, slots=True)
class Situation:
    manifest: Object
    """As last seen."""
    in_api: bool
    provider: Provider
    """Only its declarations are read."""
    runtime: ContainerRuntime | None
    """The same, if the provider is one."""
    takes_updates: bool
    provider_ready: bool
    """Whether the ping succeeds, and the runs of an earlier agent have been asked about."""
    outage: str
    """Why the ping fails, if it does."""
    busy: bool
    """Whether a call of the provider for this pod has yet to be answered."""
    refresh_at: float
    """When its tokens, ConfigMaps or Secrets should be read again."""

    @property
    def deleted(self) -> bool:
        return not self.in_api or "deletionTimestamp" in self.manifest["metadata"]

    @property
    def terminal(self) -> bool:
        return is_terminal(self.manifest)

    @property
    def grace(self) -> float:
        default = self.manifest["spec"].get("terminationGracePeriodSeconds", 30)
        grace = self.manifest["metadata"].get("deletionGracePeriodSeconds", default)
        return max(float(grace) if self.in_api else 0, LEAST_GRACE if self.runtime else 0)

    def time_left(self, now: Now) -> float:
        """Until `activeDeadlineSeconds` is reached."""
        limit = self.manifest["spec"].get("activeDeadlineSeconds")
        started = self.manifest["status"].get("startTime")
        if not (limit and started) or self.terminal:
            return math.inf
        return float(limit) - (now.wall - datetime.fromisoformat(started)).total_seconds()

    def must_end(self, now: Now) -> bool:
        return self.deleted or self.terminal or self.time_left(now) <= 0

    def edited_since(self, given: Pod | None) -> bool:
        if not given or given.manifest["spec"] != self.manifest["spec"]:
            return True
        before, current = given.manifest["metadata"], self.manifest["metadata"]
        return any(before.get(key) != current.get(key) for key in ("labels", "annotations"))
