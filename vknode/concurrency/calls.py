"""Calls into code that we do not trust to return, such as a provider's.

A call runs in a task of its own and is timed from outside, because a coroutine that waits for a
thread can ignore cancellation. These are the only tasks outside a task group: a group would wait
for a stuck one for ever, and the agent has to be able to stop.

Each call is in a *lane*, such as the key of the run that it is about. A lane has one call at a
time, and a call that has overrun its deadline keeps its lane until it has really ended.

Calls that always follow each other can share one task, as a *series*. See `Calls.in_series`.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from vknode.concurrency import leader_deadline
from vknode.system import clock

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_WAIT = 0.3
_threads_of_call: ContextVar[set[Future[Any]]] = ContextVar("threads_of_call")


@dataclass(slots=True)
class _CallSeries:
    """A series holds what its task shares with the caller that waits for it."""

    scope: anyio.CancelScope
    overrun: asyncio.Future[float]
    """This gets the timeout of the first call that has passed its deadline."""
    lanes: list[Hashable] = field(default_factory=list)
    """These are the lanes of the call that is under way."""

    def give_up(self, timeout: float) -> None:
        self.scope.cancel()
        if not self.overrun.done():
            self.overrun.set_result(timeout)


class Calls:
    """Runs calls under a deadline, one at a time in each lane."""

    def __init__(self) -> None:
        self._busy_lanes: dict[Hashable, asyncio.Future[Any]] = {}  # each is done when it is free
        self._series: dict[object, _CallSeries] = {}  # by task

    async def call(self, lane: Hashable, function: Callable[[], Awaitable[T]], timeout: float) -> T:
        """Return what `function` returns, or cancel it and raise TimeoutError.

        The wait for an earlier call in the same lane counts towards the timeout.
        """
        return await self.call_batch(lane, (), lambda _: function(), timeout)

    async def call_batch(
        self,
        lane: Hashable,
        others: Iterable[str],
        function: Callable[[list[str]], Awaitable[T]],
        timeout: float,
    ) -> T:
        """Make a call that also takes the free lanes among `others`. `function` is given those."""
        deadline = clock.monotonic() + timeout
        while lane in self._busy_lanes:
            await _wait_for(self._busy_lanes[lane], deadline, timeout)
        free = [other for other in others if other not in self._busy_lanes]
        lanes = [lane, *free]
        call = partial(function, free)
        series = self._series.get(asyncio.current_task())
        if series and not series.lanes:
            return await self._call_in_series(series, lanes, call, deadline, timeout)
        return await self._call_in_new_task(lanes, call, deadline, timeout)

    async def in_series(self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function` in one task, which all of its calls use in place of a task each.

        Each call keeps its own lane and deadline. If one overruns or cancels itself, the whole
        series ends, so that error is raised here and not inside `function`.
        """
        series = _CallSeries(anyio.CancelScope(), asyncio.get_running_loop().create_future())
        task = asyncio.create_task(_run(function, series.scope))
        self._series[task] = series
        task.add_done_callback(self._series_ended)
        endings: list[asyncio.Future[Any]] = [task, series.overrun]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            series.scope.cancel()
            raise
        if series.overrun.done():
            raise _no_answer(series.overrun.result())
        return _result_of(task)

    @asynccontextmanager
    async def draining(self) -> AsyncIterator[None]:
        """On the way out, give cancelled calls a moment to clean up, and then abandon them."""
        try:
            yield
        finally:
            if self._busy_lanes:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(self._busy_lanes.values(), timeout=_EXIT_WAIT)

    async def _call_in_new_task(
        self,
        lanes: list[Hashable],
        call: Callable[[], Awaitable[T]],
        deadline: float,
        timeout: float,
    ) -> T:
        scope = anyio.CancelScope()
        task = asyncio.create_task(_run(call, scope))
        self._busy_lanes |= dict.fromkeys(lanes, task)
        task.add_done_callback(partial(self._call_ended, lanes))
        try:
            await _wait_for(task, deadline, timeout)
        except BaseException:
            scope.cancel()
            raise
        return _result_of(task)

    async def _call_in_series(
        self,
        series: _CallSeries,
        lanes: list[Hashable],
        call: Callable[[], Awaitable[T]],
        deadline: float,
        timeout: float,
    ) -> T:
        """Make a call in the current task. A cancelled one keeps its lanes until the task ends."""
        loop = asyncio.get_running_loop()
        self._busy_lanes |= dict.fromkeys(lanes, loop.create_future())
        series.lanes = lanes
        timer = loop.call_at(deadline, series.give_up, timeout)
        try:
            await leader_deadline.confirm()
            with exit_as_error():
                result = await call()
        except Exception:
            self._free_lanes_of(series)
            raise
        finally:
            timer.cancel()
        self._free_lanes_of(series)
        await checkpoint_if_cancelled()  # the call may have ignored its cancellation
        return result

    def _free_lanes_of(self, series: _CallSeries) -> None:
        if series.lanes:
            self._busy_lanes[series.lanes[0]].set_result(None)
        for lane in series.lanes:
            del self._busy_lanes[lane]
        series.lanes = []

    def _series_ended(self, task: asyncio.Task[Any]) -> None:
        self._free_lanes_of(self._series.pop(task))
        _mark_failure_as_seen(task)

    def _call_ended(self, lanes: list[Hashable], task: asyncio.Task[Any]) -> None:
        for lane in lanes:
            del self._busy_lanes[lane]
        _mark_failure_as_seen(task)


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Make `sys.exit` an ordinary error. asyncio would let it end the whole event loop."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


async def _run(function: Callable[[], Awaitable[T]], scope: anyio.CancelScope) -> T:
    """Be the task of a call or a series. If cancelled, last as long as its threads."""
    threads: set[Future[Any]] = set()
    _threads_of_call.set(threads)
    with scope, exit_as_error():
        await leader_deadline.confirm()
        return await function()
    await asyncio.gather(*map(asyncio.wrap_future, threads.copy()), return_exceptions=True)
    raise asyncio.CancelledError


async def _wait_for(future: asyncio.Future[Any], deadline: float, timeout: float) -> None:
    time_left = deadline - clock.monotonic() if deadline < math.inf else None
    await asyncio.wait([future], timeout=time_left)
    if not future.done():
        raise _no_answer(timeout)


def _no_answer(timeout: float) -> TimeoutError:
    return TimeoutError(f"no answer within {timeout:g}s")


def _result_of(task: asyncio.Task[T]) -> T:
    if task.cancelled():  # the callee has cancelled itself, which must not cancel the caller
        raise RuntimeError("the call was cancelled")
    return task.result()


def _mark_failure_as_seen(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from logging a failure that came too late for anybody to await it."""
    if not task.cancelled():
        task.exception()


class CallExecutor(ThreadPoolExecutor):
    """This is a default executor under which a cancelled call lasts as long as its threads.

    `asyncio.to_thread` returns when cancelled and leaves its thread running. The pool is also
    large, so that a provider's threads cannot starve the name look-ups of the heartbeat.
    """

    def __init__(self) -> None:
        super().__init__(max_workers=4096)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        threads = _threads_of_call.get(set())
        threads.add(future)
        future.add_done_callback(threads.discard)
        return future
