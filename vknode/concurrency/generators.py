"""Closing a provider's async generator in the task that started it.

A generator that is left open is closed later by the event loop, from another task. By then its
clean-up is late, and any cancel scope inside it raises, because a scope must end in its own task.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import TypeVar

T = TypeVar("T")


def closing(iterator: AsyncIterator[T]) -> AbstractAsyncContextManager[AsyncIterator[T]]:
    """Return a context that closes an async generator, and leaves any other iterator alone."""
    if isinstance(iterator, AsyncGenerator):
        return aclosing(iterator)
    return nullcontext(iterator)
