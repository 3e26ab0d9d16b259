"""Running one probe of one container. It only reports: the pod worker decides what follows."""

from collections.abc import Awaitable, Callable

import anyio

from vknode.runtime.handlers import Failed
from vknode.runtime.hooks import Checker


async def probe_forever(
    checker: Checker, kind: str, age: float, report: Callable[[bool], Awaitable[None]]
) -> None:
    """Report each result that has come often enough in a row. The container is `age` old."""
    probe, last, streak = checker.spec[kind], None, 0
    await anyio.sleep(max(0, probe.get("initialDelaySeconds", 0) - age))
    while True:
        began = anyio.current_time()
        passed = await _probe_once(checker, kind)
        checker.probe_counts[checker.run.container, kind, passed] += 1
        if passed is not None:
            last, streak = passed, streak + 1 if passed == last else 1
            if streak >= probe["successThreshold" if passed else "failureThreshold"]:
                await report(passed)
        await anyio.sleep_until(began + probe["periodSeconds"])


async def _probe_once(checker: Checker, kind: str) -> bool | None:
    """None if the back end was at fault, which says nothing about the container."""
    probe = checker.spec[kind]
    problem: Exception = Failed(f"no answer within {probe['timeoutSeconds']}s")
    with anyio.move_on_after(probe["timeoutSeconds"]):
        try:
            await checker.perform(kind, {**probe, "probe": kind.removesuffix("Probe")})
            return True
        except Exception as error:
            problem = error
    checker.warn("Unhealthy", kind.replace("Probe", " probe"), problem)
    return False if isinstance(problem, Failed) else None
