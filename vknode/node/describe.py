"""Asking the back end what a node is like."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.contract.node import NodeDescription
from vknode.errors import explain
from vknode.node.schedule import RenewalSchedule
from vknode.telemetry.failures import FailureLog

_LEAST_INTERVAL = 0.1


@dataclass(frozen=True)
class Undescribed:
    cause: str = "waiting for the provider to describe the node"


async def describe_forever(
    name: str,
    describe: Callable[[], Awaitable[NodeDescription]],
    interval: float,
    hints: Notifier,
    result: Broadcast[NodeDescription | Undescribed],
    schedule: RenewalSchedule,
) -> None:
    """Describe now, on each hint and each interval. A failure keeps the last description."""
    failures = FailureLog("provider.describe_node", schedule.log, node=name)
    backoff, hinted = Backoff(1, min(interval, 30)), Changes(hints)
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
            now = anyio.current_time()
            await hinted.wait(schedule.next_turn(now, interval) - now)
            await anyio.sleep_until(now + _LEAST_INTERVAL)
