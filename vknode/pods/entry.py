"""One row of the table of pods. Others leave news in it, and only the reconciler writes `state`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import anyio

from vknode.contract.run import Run
from vknode.contract.state import Ended, Lost, State
from vknode.kube.objects import Object
from vknode.pods.actions import Done, Failed, Reported
from vknode.pods.fit import Footprint
from vknode.pods.resolve.resolver import Needs
from vknode.pods.state import Finished, PodState, Starting


@dataclass(slots=True, eq=False)
class PodEntry:
    uid: str
    stem: str
    """Its keys, without the attempt."""
    manifest: Object
    """As last seen."""
    state: PodState
    wake: Callable[[str], None]
    in_api: bool = True
    pending_since: float | None = None
    """When it was first seen, until it leaves the phase Pending."""
    released: bool = False
    """Its node is no longer ours. A turn that is under way ends at its next step."""
    call: anyio.CancelScope | None = None
    """Of the provider call whose result the reconciler has yet to take."""
    result: Done | Failed | None = None
    news: Reported | None = None
    footprint: Footprint | None = None
    """From its admission to its end, if the provider enforces capacity."""
    needs: Needs = field(default_factory=Needs)
    warnings: set[tuple[str, str]] = field(default_factory=set)
    """Those that have been shown, so that each is shown once."""

    @property
    def key(self) -> str:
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
        checkpoint = self.state.checkpoint
        if checkpoint.previous is None:
            return None
        key = f"{self.stem}-{checkpoint.attempt - 1}"
        return replace(self.run, key=key, handle=checkpoint.previous)

    @property
    def busy(self) -> bool:
        """Whether an observation now could be older than the result of a call."""
        return self.call is not None or isinstance(self.state, Starting)

    def observed(self, report: State | None) -> None:
        """Leave a report for the reconciler, unless it is no news. An end is never replaced."""
        known = self.news.report if self.news else getattr(self.state, "report", None)
        if not isinstance(known, Ended) and (report is None or report != known):
            self.news = Reported(report)
            self.wake(self.uid)

    def claims(self, attempt: int) -> bool:
        """Whether a run of this pod that the provider has found is no orphan."""
        state, current = self.state, self.state.checkpoint.attempt
        if attempt == current:
            return not (isinstance(state, Finished) and isinstance(state.report, Lost))
        return attempt > current or (attempt == current - 1 and self.previous_run is not None)
