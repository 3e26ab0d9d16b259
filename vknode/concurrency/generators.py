"""Closes a provider's async generator in the task that started it."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import TypeVar

T = TypeVar("T")


def closing(iterator: AsyncIterator[T]) -> AbstractAsyncContextManager[AsyncIterator[T]]:
    return aclosing(iterator) if isinstance(iterator, AsyncGenerator) else nullcontext(iterator)
