"""Calls into code that we do not trust to return, such as a provider's.

A call runs in a task of its own and is timed from outside, because a coroutine that waits for a
thread can ignore cancellation. These are the only tasks outside a task group: a group would wait
for a stuck one for ever, and the agent has to be able to stop.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar

import anyio

from vknode.concurrency import leader_deadline

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_WAIT = 0.3
_threads_of_call: ContextVar[set[Future[Any]]] = ContextVar("threads_of_call")


class Calls:
    """Runs calls under a deadline, one at a time per lane."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[Any]] = {}

    async def call(self, lane: Hashable, function: Callable[[], Awaitable[T]], timeout: float) -> T:
        """Return what `function` returns, or cancel it and raise TimeoutError.

        A call that overruns keeps its lane until it really ends. The next one waits for that,
        within its own timeout.
        """
        return await self.call_batch(lane, (), lambda _: function(), timeout)

    async def call_batch(
        self,
        lane: Hashable,
        others: Iterable[str],
        function: Callable[[list[str]], Awaitable[T]],
        timeout: float,
    ) -> T:
        """Like `call`, but also takes the free lanes among `others`, and passes them on."""
        deadline = anyio.current_time() + timeout
        while earlier := self._running.get(lane):
            await _wait_for(earlier, deadline, timeout)
        free = [other for other in others if other not in self._running]
        lanes, scope = [lane, *free], anyio.CancelScope()
        task = asyncio.create_task(_run(partial(function, free), scope))
        self._running |= dict.fromkeys(lanes, task)
        task.add_done_callback(partial(self._finished, lanes))
        try:
            await _wait_for(task, deadline, timeout)
        except BaseException:
            scope.cancel()
            raise
        if task.cancelled():  # the callee cancelled itself; the caller goes on
            raise RuntimeError("the call was cancelled")
        return task.result()

    def busy(self, lane: Hashable) -> bool:
        return lane in self._running

    @asynccontextmanager
    async def draining(self) -> AsyncIterator[None]:
        """On the way out, give cancelled calls a moment to clean up, then abandon them."""
        try:
            yield
        finally:
            if self._running:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(self._running.values(), timeout=_EXIT_WAIT)

    def _finished(self, lanes: list[Hashable], task: asyncio.Task[Any]) -> None:
        for lane in lanes:
            del self._running[lane]
        if not task.cancelled():
            task.exception()  # marks a late failure, which nobody awaits, as seen


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Make `sys.exit` an ordinary error. asyncio would let it end the whole event loop."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error


async def _wait_for(task: asyncio.Task[Any], deadline: float, timeout: float) -> None:
    left = deadline - anyio.current_time() if deadline < math.inf else None
    await asyncio.wait([task], timeout=left)
    if not task.done():
        raise TimeoutError(f"no answer within {timeout:g}s")


async def _run(function: Callable[[], Awaitable[T]], scope: anyio.CancelScope) -> T:
    threads: set[Future[Any]] = set()
    _threads_of_call.set(threads)
    with scope, exit_as_error():
        await leader_deadline.confirm()
        return await function()
    await asyncio.gather(*map(asyncio.wrap_future, threads.copy()), return_exceptions=True)
    raise asyncio.CancelledError


class CallExecutor(ThreadPoolExecutor):
    """A default executor under which a cancelled call lasts as long as its threads.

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
