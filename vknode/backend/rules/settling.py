"""When to believe a provider that says that a run is `Gone`.

Many back ends list a new run only some seconds after they have accepted it. Believing them too soon
would start the run a second time, or fail it while it runs. So until a run has been observed once,
`Gone` is doubted for as long as the run is younger than `settling_time`.

A state's `doubt_until` holds the end of that doubt by the event loop's clock, or else 0.
"""

from datetime import datetime

from vknode.backend.capabilities import Capabilities
from vknode.backend.rules.stopping import kill_interval
from vknode.contract.state import Gone, Lost
from vknode.system.clock import Now


def doubt_until(began: datetime | None, settling_time: float, now: Now) -> float:
    """Return the `doubt_until` of a run that began then. None stands for just now."""
    age = max(0, now.wall.timestamp() - began.timestamp()) if began else 0
    time_left = settling_time - age
    if time_left <= 0:
        return 0
    return now.monotonic + time_left


def is_followed_up(doubt_until: float, now: float, capabilities: Capabilities) -> bool:
    """Say whether a doubted run is still polled closely.

    That goes on for a little longer than the doubt, so that the doubt is settled soon. It must not
    go on for ever, since the provider may keep leaving the run out of its answers.
    """
    return doubt_until > 0 and now <= doubt_until + kill_interval(capabilities)


def lost(gone: Gone) -> Lost:
    """Return the end of a run whose `Gone` is believed."""
    return Lost(message=gone.message or "the provider has no trace of it")
