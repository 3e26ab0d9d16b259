"""Which Events a kubelet would record when a container changes state. No I/O."""

from collections.abc import Iterator

from vknode.backend.rules import events
from vknode.backend.rules.events import PodEvent
from vknode.backend.rules.restarts import START_ERROR
from vknode.containers.state import Alive, ContainerState, Creating, Idle, Suspected, latest
from vknode.contract.state import Ended, Running


def start_events(before: ContainerState, after: ContainerState, name: str) -> Iterator[PodEvent]:
    """Yield the Events of a start, however briefly the container ran.

    It may go from Creating straight to its end, or wait for a while between Created and Started.
    """
    if not isinstance(after, Alive | Idle):
        return
    is_new = isinstance(before, Creating | Suspected) and after.attempt > before.idle.attempt
    was_waiting = isinstance(before, Alive) and not isinstance(before.report, Running)
    if is_new:
        yield events.created(name)
    elif not was_waiting:
        return
    match latest(after):
        case Ended() as ended if ended.reason == START_ERROR:
            yield events.failed_to_start(ended.message)
        case Running() | Ended(exit_code=int()):
            yield events.started(name)


def kill_reason(before: ContainerState, after: ContainerState) -> str | None:
    """Return why a container has just been told to stop, or None if it has not.

    The reason is empty if its whole pod stops.
    """
    was_told_before = isinstance(before, Alive | Suspected) and before.kill
    if isinstance(after, Alive) and after.kill and not was_told_before:
        return after.kill.why
    return None
