"""Asking the back end what a node is like."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Bell, Broadcast, Changes
from vknode.contract.node import NodeDescription
from vknode.errors import explain
from vknode.node.seat import Seat
from vknode.telemetry.trouble import Trouble

_LEAST_INTERVAL = 0.1


@dataclass(frozen=True)
class Undescribed:
    cause: str = "waiting for the provider to describe the node"


async def keep_describing(
    name: str,
    describe: Callable[[], Awaitable[NodeDescription]],
    interval: float,
    hints: Bell,
    result: Broadcast[NodeDescription | Undescribed],
    seat: Seat,
) -> None:
    """Describe now, on each hint and each interval. A failure keeps the last description."""
    trouble = Trouble("provider.describe_node", seat.log, node=name)
    backoff, hinted = Backoff(1, min(interval, 30)), Changes(hints)
    while True:
        try:
            description: object = await describe()
            if not isinstance(description, NodeDescription):
                raise TypeError(f"it returned {type(description).__name__}, not NodeDescription")
        except Exception as error:
            trouble.failed(explain(error))
            if isinstance(result.value, Undescribed):
                result.set(Undescribed(f"the provider's describe_node failed: {explain(error)}"))
            await hinted.wait(backoff.delay())
        else:
            trouble.succeeded()
            backoff.reset()
            result.set(description)
            now = anyio.current_time()
            await hinted.wait(seat.next_turn(now, interval) - now)
            await anyio.sleep_until(now + _LEAST_INTERVAL)
