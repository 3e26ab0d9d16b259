"""The node's jobs as the latest poll saw them. Only this asks Slurm, at its own steady pace."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import anyio

from vknode import Broadcast, Context, Ended, Gone, Running, State
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.inbound import state_of
from vknode.providers.slurm.link import CallError, Link

_POLLS_PER_CAPACITY = 6
_POLL_TIMEOUT = 300
_LONGEST_PAUSE = 60


class Queue:
    def __init__(self, context: Context, link: Link, root: str) -> None:
        self._context, self._link, self._root = context, link, root
        self._config: SlurmConfig = context.config
        self._changed_at: dict[str, float] = {}
        self._last_event: dict[str, int] = {}
        self.states: dict[str, State | None] = {}
        """None is for a job that exists, in an unknown state."""
        self.usage: dict[str, Mapping[str, Any]] = {}
        self.capacity: Mapping[str, Any] = {}
        self.problem = Broadcast[str | None](None)
        """Why the latest poll failed, if it did. None before the first."""

    async def run(self) -> None:
        pause = self._config.poll_interval
        while True:
            try:
                async with self._link.connected(self._config, self._root):
                    await self._link.call("check", apptainer=self._config.runtime == "apptainer")
                    pause = self._config.poll_interval
                    await self._poll_forever()
            except* Exception as group:
                error: BaseException = group
                while isinstance(error, BaseExceptionGroup):
                    error = error.exceptions[0]
                self.problem.set(str(error) or "the login node gives no answer")
            await anyio.sleep(pause)  # sites ban an address that fails to log in too often
            pause = max(pause, min(2 * pause, _LONGEST_PAUSE, 6 * self._config.poll_interval))

    def submitted(self, key: str, state: State) -> State:
        """A poll that is under way may have missed the job."""
        self._changed_at[key] = anyio.current_time()
        self._last_event.setdefault(key, 0)
        if isinstance(known := self.states.get(key), Gone | None):
            self.states[key] = known = state
        return known

    def removed(self, key: str) -> None:
        self._changed_at[key] = anyio.current_time()
        for table in (self.states, self.usage, self._last_event):
            table.pop(key, None)

    async def _poll_forever(self) -> None:
        for number in count():
            try:
                with anyio.fail_after(_POLL_TIMEOUT):
                    await self._poll()
                    if number % _POLLS_PER_CAPACITY == 0 or self.problem.value:
                        await self._read_capacity()
                self.problem.set("")
            except CallError as error:
                if error.kind != "Failure":  # the file system, so begin again
                    raise
                self.problem.set(str(error))
            await anyio.sleep(self._config.poll_interval)

    async def _read_capacity(self) -> None:
        capacity = await self._link.call("capacity", partitions=self._config.partitions())
        if capacity != self.capacity:
            self.capacity = capacity
            self._context.node_changed(self._context.node_names[0])

    async def _poll(self) -> None:
        began = anyio.current_time()
        ended = [key for key, state in self.states.items() if isinstance(state, Ended)]
        jobs = await self._link.call("poll", ended=ended)
        self._changed_at = {key: at for key, at in self._changed_at.items() if at >= began}
        for key in (jobs.keys() | self.states.keys()) - self._changed_at.keys():
            before = self.states.get(key)
            if key not in jobs:
                self.removed(key)
            elif job := jobs[key]:
                self.states[key] = state_of(job) or before
                self._take_news(key, job["runner"] or {})
            if self.states.get(key) != before:
                self._context.changed(key)

    def _take_news(self, key: str, runner: Mapping[str, Any]) -> None:
        """Events from before this agent's first look have been recorded by an earlier one."""
        self.usage[key], events = runner.get("usage", {}), runner.get("events", ())
        seen, self._last_event[key] = self._last_event.get(key), events[-1][0] if events else 0
        containers = getattr(self.states[key], "containers", {})
        # vknode itself records the start of a container that it shows as running.
        shown = {f"Started container {n}" for n, c in containers.items() if isinstance(c, Running)}
        for number, about, reason, message, warning in () if seen is None else events:
            if number > seen and message not in shown:
                self._context.event(about, reason, message, warning=warning)
