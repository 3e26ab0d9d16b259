"""The Events that a kubelet records when a container changes state. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from vknode.contract.state import Ended, Running
from vknode.runtime.state import (
    START_ERROR,
    Alive,
    ContainerState,
    Idle,
    Starting,
    Unconfirmed,
    attempt_of,
    latest,
)


class Event(NamedTuple):
    reason: str
    message: str
    warning: bool = False


def start_events(before: ContainerState, after: ContainerState, name: str) -> Iterator[Event]:
    """However briefly it ran: a container may go from Starting straight to its end."""
    if not isinstance(after, Alive | Idle):
        return
    if isinstance(before, Starting | Unconfirmed) and after.attempt > attempt_of(before.idle):
        yield Event("Created", f"Created container: {name}")
    elif not isinstance(before, Alive) or isinstance(before.report, Running):
        return
    state = latest(after)
    if isinstance(state, Ended) and state.reason == START_ERROR:
        yield Event("Failed", f"Error: {state.message}", warning=True)
    elif isinstance(state, Running) or (isinstance(state, Ended) and state.exit_code is not None):
        yield Event("Started", f"Started container {name}")


def kill_reason(before: ContainerState, after: ContainerState) -> str | None:
    """If it has just been told to stop: why, which is empty if the whole pod stops."""
    is_new = not (isinstance(before, Alive | Unconfirmed) and before.kill)
    return after.kill.why if isinstance(after, Alive) and after.kill and is_new else None
