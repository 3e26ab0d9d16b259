"""These two loops keep asking the provider whether it works, and what each node is like.

An agent has one ping, and one description for each node. Each loop only publishes its latest
answer, so a provider that hangs holds up no write. `readiness.py` and `desired.py` turn the answers
into a Node's status.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from vknode.backend.hosted import PingResult
from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.contract.node import NodeDescription
from vknode.errors import explain
from vknode.node.schedule import RenewalSchedule
from vknode.system import clock
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import PINGS

_FIRST_RETRY_DELAY = 1
_LONGEST_RETRY_DELAY = 30
_LEAST_DESCRIBE_INTERVAL = 0.1  # limits the rate if the provider hints without pause


@dataclass(frozen=True)
class Undescribed:
    """This stands in for a node's description until the provider has given one."""

    cause: str = "waiting for the provider to describe the node"


async def ping_forever(
    ping: Callable[[], Awaitable[None]],
    interval: float,
    threshold: int,
    result: Broadcast[PingResult],
) -> None:
    """Call `ping`, which must come with its own deadline, and publish the result.

    A failure is published only once there have been `threshold` in a row.
    """
    failures = FailureLog("provider.ping")
    failures_in_a_row = 0
    while True:
        started = clock.monotonic()
        try:
            await ping()
        except Exception as error:
            failures_in_a_row += 1
            PINGS.labels("failure").inc()
            failures.failed(explain(error))
            if failures_in_a_row >= threshold:
                result.set(PingResult(False, f"the provider's ping failed: {explain(error)}"))
        else:
            failures_in_a_row = 0
            PINGS.labels("success").inc()
            failures.succeeded()
            result.set(PingResult(True))
        await anyio.sleep_until(started + interval)


async def describe_forever(
    name: str,
    describe: Callable[[], Awaitable[NodeDescription]],
    interval: float,
    hints: Notifier,
    result: Broadcast[NodeDescription | Undescribed],
    schedule: RenewalSchedule,
) -> None:
    """Describe a node now, on each hint and at each interval. A failure keeps the last answer."""
    failures = FailureLog("provider.describe_node", schedule.log, node=name)
    backoff = Backoff(_FIRST_RETRY_DELAY, min(interval, _LONGEST_RETRY_DELAY))
    hinted = Changes(hints)
    while True:
        try:
            description: object = await describe()
            if not isinstance(description, NodeDescription):
                raise TypeError(f"it returned {type(description).__name__}, not NodeDescription")
        except Exception as error:
            failures.failed(explain(error))
            if isinstance(result.value, Undescribed):
                result.set(Undescribed(f"the provider's describe_node failed: {explain(error)}"))
            await hinted.wait(backoff.delay())
        else:
            failures.succeeded()
            backoff.reset()
            result.set(description)
            now = clock.monotonic()
            due = schedule.next_turn(now, interval)
            await hinted.wait(due - now)
            await anyio.sleep_until(now + _LEAST_DESCRIBE_INTERVAL)
