"""Asking the back end whether it works."""

from collections.abc import Awaitable, Callable

import anyio

from vknode.concurrency.broadcast import Broadcast
from vknode.errors import explain
from vknode.provider_client import PingResult
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.metrics import PINGS


async def ping_forever(
    ping: Callable[[], Awaitable[None]],
    interval: float,
    threshold: int,
    result: Broadcast[PingResult],
) -> None:
    """Call `ping`, which must come with its own deadline, and publish the result."""
    in_a_row, failures = 0, FailureLog("provider.ping")
    while True:
        started = anyio.current_time()
        try:
            await ping()
        except Exception as error:
            in_a_row += 1
            PINGS.labels("failure").inc()
            failures.failed(explain(error))
            if in_a_row >= threshold:
                result.set(PingResult(False, f"the provider's ping failed: {explain(error)}"))
        else:
            in_a_row = 0
            PINGS.labels("success").inc()
            failures.succeeded()
            result.set(PingResult(True))
        await anyio.sleep_until(started + interval)
