"""What the agent knows about one pod, or about one orphaned run."""

import math
from dataclasses import dataclass, field, replace

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.contract.pod import Pod
from vknode.contract.restarts import lost
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, Present, State
from vknode.kube.objects import Object
from vknode.pods.checkpoint import Checkpoint, Stage
from vknode.pods.resolve.resolver import Needs
from vknode.pods.status.pod import PodFailure

_START_DELAYS = (0.1, 15)


@dataclass(slots=True)
class Attempt:
    """What is known of the current run. Times are the event loop's."""

    state: Present | None = None
    """None until the provider has said something."""
    launching: bool = False
    """Between the record and the end of `start`, when to be gone means nothing."""
    vanished: bool = False
    gone_since: float = math.inf
    pod: Pod | None = None
    """As the provider was last given it."""
    retry_at: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(*_START_DELAYS))
    stop_again_at: float = 0
    stopping: anyio.CancelScope | None = None
    """Around a graceful `stop`, in which a provider may sit out the grace period."""
    stopped: bool = False
    """Whether the provider has been told to stop it since it ended."""


@dataclass(slots=True, eq=False)
class PodEntry:
    id: str
    """The pod's UID, or an orphan's key."""
    stem: str
    """Its keys, without the attempt."""
    node: str
    manifest: Object | None
    """As last seen. None for an orphan."""
    record: Checkpoint
    in_api: bool = True
    written: bool = False
    """Whether we may have written the record. Until then, the published one is the truth."""
    attempt: Attempt = field(default_factory=Attempt)
    needs: Needs = field(default_factory=Needs)
    verdict: PodFailure | None = None
    kill_at: float = math.inf
    removed: bool = False
    complaint: str = ""
    """The latest error that was shown, so that each is shown once."""

    @property
    def key(self) -> str:
        return f"{self.stem}-{self.record.attempt}"

    @property
    def name(self) -> tuple[str, str]:
        assert self.manifest
        return self.manifest["metadata"]["namespace"], self.manifest["metadata"]["name"]

    @property
    def run(self) -> Run:
        return Run(key=self.key, handle=self.record.handle, node=self.node, manifest=self.manifest)

    @property
    def previous_run(self) -> Run | None:
        if self.record.previous is None:
            return None
        key = f"{self.stem}-{self.record.attempt - 1}"
        return replace(self.run, key=key, handle=self.record.previous)

    @property
    def leaving(self) -> bool:
        """Whether the pod has been deleted, gracefully or not."""
        return not (
            self.in_api and self.manifest and "deletionTimestamp" not in self.manifest["metadata"]
        )

    @property
    def ended(self) -> bool:
        return isinstance(self.attempt.state, Ended)

    @property
    def observable(self) -> bool:
        may_exist = self.record.stage is not Stage.NEW or self.kill_at < math.inf
        return may_exist and not (self.ended or self.attempt.launching)

    def changed(self, manifest: Object | None) -> None:
        """Take in the pod as the server has it. None means that it is gone."""
        if self.attempt.stopping and (not manifest or _grace(manifest) != _grace(self.manifest)):
            self.attempt.stopping.cancel()
        self.manifest, self.in_api = manifest or self.manifest, manifest is not None

    def claims(self, attempt: int) -> bool:
        """Whether a run of this pod that the provider has found is no orphan."""
        if attempt == self.record.attempt:
            return not self.attempt.vanished
        is_previous = attempt == self.record.attempt - 1 and self.record.previous is not None
        return is_previous or attempt > self.record.attempt

    def saw(self, state: State, settling_time: float) -> bool:
        """Take in the provider's word on the current run, and say whether it is news."""
        attempt, before = self.attempt, self.attempt.state
        if self.ended:
            return False
        if not isinstance(state, Gone):
            handle = state.handle or self.record.handle
            if (self.record.stage, self.record.handle) != (Stage.STARTED, handle):
                self.record = replace(self.record, stage=Stage.STARTED, handle=handle)
            attempt.state = state
            return state != before
        now = anyio.current_time()
        attempt.gone_since = min(attempt.gone_since, now)
        if self.record.stage is Stage.STARTING and now < attempt.gone_since + settling_time:
            return False
        attempt.state, attempt.vanished, attempt.stopped = lost(state), True, True
        return True


def _grace(manifest: Object | None) -> object:
    return manifest and manifest["metadata"].get("deletionGracePeriodSeconds")
