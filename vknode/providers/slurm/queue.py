"""The node's jobs, as the latest poll saw them.

One task keeps the link connected and polls Slurm at a steady pace. The provider answers `observe`
from the tables here, so the load on Slurm's controller does not grow with the number of pods.
`states.py` turns what a poll says about each job into a state.

A poll takes time, and its answer may be older than a submission or a removal that was made
meanwhile. So the provider reports those here, and a poll skips what changed after it began.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import anyio

from vknode import Broadcast, Context, Ended, Gone, Running, State
from vknode.contract.state import Suspended
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.formats.calls import CallError, PartitionRules, PolledJob
from vknode.providers.slurm.formats.state_file import RunnerReport
from vknode.providers.slurm.link import LoginLink
from vknode.providers.slurm.site.failures import Failure
from vknode.providers.slurm.states import state_of

_POLLS_PER_SURVEY = 6
_POLL_TIMEOUT = 300
_LONGEST_PAUSE = 60
_LONGEST_PAUSE_IN_POLLS = 6
_CLEANING_INTERVAL = 3600


class SiteOffer(NamedTuple):
    """This is the part of a `SiteSurvey` that shows on the Node."""

    capacity: Mapping[str, int]
    disk: int
    machine: str


class Queue:
    """This polls the site, and holds what it has learnt. Its tables are by the key of the run."""

    def __init__(self, context: Context, link: LoginLink, root: str) -> None:
        self._context = context
        self._config: SlurmConfig = context.config
        self._link = link
        self._root = root
        self._changed_at: dict[str, float] = {}
        self._last_event: dict[str, int] = {}
        self.states: dict[str, State | None] = {}
        """A job that exists, but whose state is not known yet, has None here."""
        self.usage: dict[str, Mapping[str, Sequence[Any]]] = {}
        """Each job has the CPU seconds and bytes of memory of its containers here, by name."""
        self.offer: SiteOffer | None = None
        """This is None until a poll has succeeded."""
        self.rules: Mapping[str, PartitionRules] = {}
        self.problem = Broadcast[str | None](None)
        """This says why the latest poll failed. It is "" after a success, and None at first."""

    async def run(self) -> None:
        """Connect and poll for ever. After a failure, connect again with ever longer pauses."""
        pause = self._config.poll_interval
        while True:
            began = anyio.current_time()
            try:
                async with (
                    self._link.connected(self._config, self._root),
                    anyio.create_task_group() as tasks,
                ):
                    await self._link.calls.check(apptainer=self._config.runtime == "apptainer")
                    pause = self._config.poll_interval
                    tasks.start_soon(self._clean_forever)
                    await self._poll_forever()
            except* Exception as group:
                was_working = self.problem.value == ""
                self.problem.set(str(_first_error_in(group)) or "the login node gives no answer")
            if was_working and anyio.current_time() > began + pause:
                continue  # a connection that has lasted is replaced at once
            await anyio.sleep(pause)  # sites ban an address that fails to log in too often
            pause = self._pause_after(pause)

    def submitted(self, key: str, state: State) -> State:
        """Record a job that has just been submitted, and return the best that is known of it."""
        self._changed_at[key] = anyio.current_time()
        self._last_event.setdefault(key, 0)
        known = self.states.get(key)
        if not isinstance(known, Gone | None):
            return known  # a poll has seen it already
        self.states[key] = state
        return state

    def removed(self, key: str) -> None:
        """Forget a job whose directory is gone."""
        self._changed_at[key] = anyio.current_time()
        self.states.pop(key, None)
        self.usage.pop(key, None)
        self._last_event.pop(key, None)

    def _pause_after(self, pause: float) -> float:
        longest = min(_LONGEST_PAUSE, _LONGEST_PAUSE_IN_POLLS * self._config.poll_interval)
        doubled = min(2 * pause, longest)
        return max(pause, doubled)  # the poll interval itself may be longer than the longest

    async def _clean_forever(self) -> None:
        while True:
            try:
                await self._link.calls.remove_unused(self._config.keep_unused_for)
            except CallError as error:
                self._context.log.warning("slurm.cleaning_failed", error=str(error))
            await anyio.sleep(_CLEANING_INTERVAL)

    async def _poll_forever(self) -> None:
        for number in count():
            try:
                with anyio.fail_after(_POLL_TIMEOUT):
                    await self._poll()
                    if number % _POLLS_PER_SURVEY == 0 or self.problem.value:
                        await self._survey()
                self.problem.set("")
            except CallError as error:
                if not error.was(Failure):
                    raise  # the fault is not Slurm's but the file system's, so start a new helper
                self.problem.set(str(error))
            await anyio.sleep(self._config.poll_interval)

    async def _survey(self) -> None:
        survey = await self._link.calls.survey(self._config.partitions())
        self.rules = survey["rules"]
        offer = SiteOffer(survey["capacity"], survey["disk"], survey["machine"])
        if offer != self.offer:
            self.offer = offer
            self._context.node_changed(self._context.node_names[0])

    async def _poll(self) -> None:
        began = anyio.current_time()
        ended = [key for key, state in self.states.items() if isinstance(state, Ended)]
        jobs = await self._link.calls.poll(ended)
        self._changed_at = {key: at for key, at in self._changed_at.items() if at >= began}
        every_key = jobs.keys() | self.states.keys()
        for key in every_key - self._changed_at.keys():
            before = self.states.get(key)
            job = jobs.get(key)
            if job:
                self._take_job(key, job)
            elif key not in jobs:
                self.removed(key)
            self._announce_change(key, before)

    def _take_job(self, key: str, job: PolledJob) -> None:
        self.states[key] = state_of(job) or self.states.get(key)
        report = RunnerReport(job["runner"])
        self.usage[key] = report.usage
        self._record_new_events(key, report)

    def _announce_change(self, key: str, before: State | None) -> None:
        after = self.states.get(key)
        if after != before:
            self._context.changed(key)
        if isinstance(after, Suspended) and not isinstance(before, Suspended):
            self._context.event(key, "Suspended", after.message, warning=True)

    def _record_new_events(self, key: str, report: RunnerReport) -> None:
        last_seen = self._last_event.get(key)
        self._last_event[key] = report.last_event_number
        if last_seen is None:
            return  # an earlier agent has recorded the Events from before this one's first look
        for event in report.events_after(last_seen):
            if event.message not in _announced_starts(self.states[key]):
                self._context.event(event.key, event.reason, event.message, warning=event.warning)


def _announced_starts(state: State | None) -> set[str]:
    """Return the messages that vknode itself records for the containers that it shows running."""
    if isinstance(state, Gone | None):
        return set()
    return {
        f"Started container {name}"
        for name, container in state.containers.items()
        if isinstance(container, Running)
    }


def _first_error_in(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
