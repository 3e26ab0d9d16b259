"""How a run is stopped, as a kubelet does it.

A graceful stop is sent once, with the grace that remains. When the grace period is over, the kill
is sent, which is a stop with a grace of 0. The kill is repeated until the run has ended.
"""

from vknode.backend.capabilities import Capabilities
from vknode.contract.state import Ended

UNEXPLAINED_END = Ended(message="the provider did not say how it ended")
"""A killed run is given this end if the provider's next answer about it is no state at all.
Otherwise a broken `observe` would keep the run for ever."""

_LEAST_KILL_INTERVAL = 5


def grace_left(kill_at: float, now: float) -> float:
    """Return the grace to send with a stop now. It is 0 once the time for the kill has come."""
    return max(0, round(kill_at - now, 1))


def kill_interval(capabilities: Capabilities) -> float:
    """Return the pause between two kills. Calls for a run never overlap, so a poll must fit in."""
    return max(_LEAST_KILL_INTERVAL, 1.5 * capabilities.min_poll_interval)


def next_stop_at(grace: float, kill_at: float, now: float, capabilities: Capabilities) -> float:
    """Return when to call `stop` again, after a call with this grace has returned."""
    if grace:
        return kill_at
    return now + kill_interval(capabilities)


def retry_stop_at(grace: float, kill_at: float, back_off_end: float) -> float:
    """Return when to call `stop` again, after a call has failed. No back-off delays the kill."""
    if grace:
        return min(back_off_end, kill_at)
    return back_off_end
