"""Running the probes and hooks of one container, with a kubelet's timing and thresholds.

A checker only reports, and the pod worker decides what follows. Each single action goes through the
runtime's `perform`, whose default is in `handlers.py`.
"""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from vknode.backend.runner import ProbeCounts
from vknode.concurrency.calls import Calls
from vknode.containers.probes.handlers import completed
from vknode.containers.probes.verdicts import CheckFailed
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.errors import explain
from vknode.telemetry import traces

_HTTP_LEEWAY = 60
"""Our own HTTP probe keeps its time itself, since only it knows whether a timeout is a verdict.

The first one also loads its library, which takes seconds on a busy host or a shared file system.
"""
_HOOK_FAILURES = {"postStart": "FailedPostStartHook", "preStop": "FailedPreStopHook"}


@dataclass(frozen=True, slots=True)
class Checker:
    """Checks one attempt at one container, whose spec is `spec`."""

    runtime: ContainerRuntime
    calls: Calls
    run: Run
    spec: Mapping[str, Any]
    addresses: Callable[[], Sequence[str]]
    probe_counts: ProbeCounts
    has_own_perform: bool = False

    async def hook(self, name: str) -> bool:
        """Run the hook `postStart` or `preStop`, and say whether it has succeeded."""
        try:
            with traces.span(name, {"k8s.container.name": self.run.container}):
                await self._perform(name, self.spec["lifecycle"][name])
        except Exception as error:
            self._warn(_HOOK_FAILURES[name], f"{name} hook", error)
            return False
        return True

    async def probe_forever(
        self, kind: str, age: float, on_verdict: Callable[[bool], Awaitable[None]]
    ) -> None:
        """Probe a container that is `age` seconds old, and report each verdict."""
        probe = self.spec[kind]
        last_result = None
        in_a_row = 0
        await anyio.sleep(max(0, probe.get("initialDelaySeconds", 0) - age))
        while True:
            began = anyio.current_time()
            passed = await self.probe_once(kind)
            self.probe_counts[self.run.container, kind, passed] += 1
            if passed is not None:
                in_a_row = in_a_row + 1 if passed == last_result else 1
                last_result = passed
                threshold = probe["successThreshold" if passed else "failureThreshold"]
                if in_a_row >= threshold:
                    await on_verdict(passed)
            await anyio.sleep_until(began + probe["periodSeconds"])

    async def probe_once(self, kind: str) -> bool | None:
        """Say whether a probe passes. None means that the back end, not the container, failed."""
        probe = self.spec[kind]
        timeout = probe["timeoutSeconds"]
        problem: Exception = CheckFailed(f"no answer within {timeout}s")
        if "httpGet" in probe and not self.has_own_perform:
            timeout += _HTTP_LEEWAY
        with anyio.move_on_after(timeout):
            try:
                await self._perform(kind, {**probe, "probe": kind.removesuffix("Probe")})
                return True
            except Exception as error:
                problem = error
        self._warn("Unhealthy", kind.replace("Probe", " probe"), problem)
        return False if isinstance(problem, CheckFailed) else None

    async def _perform(self, name: str, handler: Mapping[str, Any]) -> None:
        """Carry out one action, and raise CheckFailed if the container is at fault.

        It gets a task of its own, since a library such as grpclib may cancel its caller.
        """
        handler = completed(handler, self.spec, self.addresses())
        perform = partial(self.runtime.perform, self.run, handler)
        problem = await self.calls.call((self.run.key, name), perform, math.inf)
        if problem:
            raise CheckFailed(problem)

    def _warn(self, reason: str, what: str, problem: Exception) -> None:
        message = f"The {what} of container {self.run.container} failed: {explain(problem)}"
        self.runtime.context.event(self.run.key, reason, message, warning=True)
