"""One row of the table of pods. Others leave news in it, and only the reconciler writes `state`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import anyio

from vknode.contract.run import Run
from vknode.contract.state import Ended, Lost, State
from vknode.kube.objects import Object, phase_of
from vknode.pods.actions import Done, Failed, News, Reported
from vknode.pods.checkpoint import Checkpoint
from vknode.pods.fit import Footprint
from vknode.pods.resolve.resolver import Needs
from vknode.pods.state import (
    Active,
    Finished,
    Pending,
    PodState,
    Restarting,
    Starting,
    Stopping,
    Unconfirmed,
)
from vknode.pods.status.resize import ResizeDecision


@dataclass(slots=True, eq=False)
class PodEntry:
    """This is all that the agent knows about one pod. It is the poller's `Follower` of its run."""

    uid: str
    stem: str
    """Each of the pod's keys begins with this."""
    manifest: Object
    """This is the pod as it was last seen, which may be before its deletion."""
    state: PodState
    wake: Callable[[str], None]
    """Called with the UID, this queues the pod for the reconciler."""
    in_api: bool = True
    pending_since: float | None = None
    """This is when the pod was first seen, until it leaves the phase Pending."""
    released: bool = False
    """If True, its node is no longer ours. A turn that is under way ends at its next step."""
    call: anyio.CancelScope | None = None
    """This cancels the call of the runner whose result the reconciler has yet to take."""
    result: Done | Failed | None = None
    reported: Reported | None = None
    """This is the newest report that the reconciler has yet to take."""
    footprint: Footprint | None = None
    """The pod takes this room from its admission to its end, if capacity is enforced."""
    allocation: ResizeDecision | None = None
    """This is set once the pod has asked for a resize."""
    first_spec: Object | None = None
    """The pod was started with this spec, unless an earlier agent has started it."""
    considered_spec: Object | None = None
    """This spec has been looked at for a resize."""
    preempted: bool = False
    """If True, the pod must end, to make room for a critical one."""
    victims: list["PodEntry"] = field(default_factory=list)
    """The pod has been promised the room of these pods. It starts once they have ended."""
    needs: Needs = field(default_factory=Needs)
    warnings: set[tuple[str, str]] = field(default_factory=set)
    """These Warnings have been recorded, by reason and message, so that each is recorded once."""

    @property
    def key(self) -> str:
        """Return the key of the pod's current run."""
        return f"{self.stem}-{self.state.checkpoint.attempt}"

    @property
    def node(self) -> str:
        return str(self.manifest["spec"]["nodeName"])

    @property
    def run(self) -> Run:
        handle = self.state.checkpoint.handle
        return Run(key=self.key, handle=handle, node=self.node, manifest=self.manifest)

    @property
    def previous_run(self) -> Run | None:
        """Return the run before the current one, if the provider still has that."""
        checkpoint = self.state.checkpoint
        if checkpoint.previous is None:
            return None
        key = f"{self.stem}-{checkpoint.attempt - 1}"
        return replace(self.run, key=key, handle=checkpoint.previous)

    @property
    def is_admitted(self) -> bool:
        """Say whether this agent or an earlier one has admitted the pod."""
        if not isinstance(self.state, Pending) or self.state.checkpoint != Checkpoint():
            return True
        return phase_of(self.manifest) == "Running"  # with `idempotent_start`, only this shows it

    @property
    def is_busy(self) -> bool:
        """Say whether an observation now could be older than the result of a call."""
        return self.call is not None or isinstance(self.state, Starting)

    def observed(self, report: State | None) -> None:
        """Leave a report for the reconciler, unless it is no news. An end is never replaced."""
        known = self._known_report()
        if isinstance(known, Ended):
            return
        # While a run is doubted, any sign of life is news.
        is_doubted = isinstance(self.state, Active | Stopping) and self.state.doubt_until
        if report is None or report != known or is_doubted:
            self.reported = Reported(report)
            self.wake(self.uid)

    def answered(self, result: Done | Failed) -> None:
        """Leave the result of the pod's call for the reconciler."""
        self.result = result
        has_newer_state = isinstance(result, Done) and result.result is not None
        if has_newer_state and self.reported and not isinstance(self.reported.report, Ended):
            self.reported = None
        self.wake(self.uid)

    def take_news(self) -> News:
        """Take the result of a call, or else a report, or else nothing."""
        news: News
        if self.result:
            news = self.result
            self.result = None
            self.call = None
        else:
            news = self.reported
            self.reported = None
        return news

    def claims(self, attempt: int) -> bool:
        """Say whether a run of this pod that the provider has found is no orphan."""
        current = self.state.checkpoint.attempt
        if attempt == current:
            is_given_up = isinstance(self.state, Finished) and isinstance(self.state.report, Lost)
            return not is_given_up
        if attempt == current - 1:
            return self.previous_run is not None
        return attempt > current

    def _known_report(self) -> State | None:
        if self.reported:
            return self.reported.report
        if isinstance(self.state, Unconfirmed | Active | Restarting | Stopping | Finished):
            return self.state.report
        return None
