"""The time at which a leader must stop acting, unless it has renewed its lease.

Cancelling at the deadline is not enough: a process that wakes from a pause runs whatever is ready
before it runs its timers. So every request and every provider call first awaits `confirm`.

`node/election.py` sets the deadline, and moves it with each renewal. Without leader election there
is no deadline, and `confirm` always returns at once.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import anyio

_scope: ContextVar[anyio.CancelScope | None] = ContextVar("leader_deadline", default=None)


@contextmanager
def leader_deadline(until: float) -> Iterator[anyio.CancelScope]:
    """Put a deadline on the block and on every task begun in it.

    To extend the deadline, move that of the scope which this yields.
    """
    with anyio.CancelScope(deadline=until) as scope:
        token = _scope.set(scope)
        try:
            yield scope
        finally:
            scope.deadline = -math.inf  # for tasks that outlive the block
            _scope.reset(token)


async def confirm() -> None:
    """Return at once, unless the leader's deadline has passed: then wait to be cancelled."""
    scope = _scope.get()
    if scope is None:
        return
    if scope.cancel_called or anyio.current_time() >= scope.deadline:
        await anyio.sleep_forever()
