"""Asking the back end whether it works."""

from collections.abc import Awaitable, Callable

import anyio

from vknode.backend import PingResult
from vknode.concurrency.broadcast import Broadcast
from vknode.errors import explain
from vknode.telemetry.metrics import PINGS
from vknode.telemetry.trouble import Trouble


async def keep_pinging(
    ping: Callable[[], Awaitable[None]],
    interval: float,
    threshold: int,
    result: Broadcast[PingResult],
) -> None:
    """Call `ping`, which must come with its own deadline, and publish the verdict."""
    failures, trouble = 0, Trouble("provider.ping")
    while True:
        started = anyio.current_time()
        try:
            await ping()
        except Exception as error:
            failures += 1
            PINGS.labels("failure").inc()
            trouble.failed(explain(error))
            if failures >= threshold:
                result.set(PingResult(False, f"the provider's ping failed: {explain(error)}"))
        else:
            failures = 0
            PINGS.labels("success").inc()
            trouble.succeeded()
            result.set(PingResult(True))
        await anyio.sleep_until(started + interval)
