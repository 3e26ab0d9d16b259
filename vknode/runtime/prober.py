"""The probes and hooks of one running container."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

import anyio

from vknode.concurrency import leader_deadline
from vknode.errors import explain
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.handlers import Failed, addressed
from vknode.runtime.pod_worker import PodWorker
from vknode.runtime.state import ContainerState


class Prober:
    """For a slot's current attempt. Cancel whatever it does when that has ended."""

    def __init__(
        self,
        runtime: ContainerRuntime,
        group: PodWorker,
        slot: ContainerState,
        changed: Callable[[], None],
    ) -> None:
        self._runtime = runtime
        self._group = group
        self._slot = slot
        self._changed = changed
        self._run = group.run_of(slot)

    async def watch(self) -> None:
        """The postStart hook, then the startup probe, then the other two."""
        slot = self._slot
        if slot.holding:
            if not await self.hook("postStart"):
                return self._kill("its postStart hook failed", {})
            slot.holding, slot.started = False, "startupProbe" not in slot.spec
            self._changed()
        if not slot.started:
            await self._start_up()
        if slot.started:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_alive)
                tasks.start_soon(self._track_readiness)

    async def hook(self, name: str) -> bool:
        """Whether it succeeded, or there is none."""
        handler = self._slot.spec.get("lifecycle", {}).get(name)
        try:
            return not handler or await self._perform(handler)
        except Exception as error:
            self._warn(f"Failed{name[0].upper()}{name[1:]}Hook", f"{name} hook", error)
            return False

    async def _start_up(self) -> None:
        async with aclosing(self._verdicts("startup")) as verdicts:
            passed = await anext(verdicts, True)
        if passed:
            self._slot.started = True
            self._changed()
        else:
            self._kill("its startup probe failed", self._slot.spec["startupProbe"])

    async def _keep_alive(self) -> None:
        async with aclosing(self._verdicts("liveness")) as verdicts:
            async for passed in verdicts:
                if not passed:
                    return self._kill("its liveness probe failed", self._slot.spec["livenessProbe"])

    async def _track_readiness(self) -> None:
        async for passed in self._verdicts("readiness"):
            if passed != self._slot.ready:
                self._slot.ready = passed
                self._changed()

    async def _verdicts(self, kind: str) -> AsyncGenerator[bool, None]:
        """Each result that has come often enough in a row. There are none without a probe."""
        if not (probe := self._slot.spec.get(f"{kind}Probe")):
            return
        await anyio.sleep(max(0, probe.get("initialDelaySeconds", 0) - self._slot.age()))
        last, streak = None, 0
        while True:
            if self._group.stopping and kind != "readiness":
                await anyio.sleep_forever()
            began = anyio.current_time()
            passed = await self._probe(kind, probe)
            if passed is not None:
                last, streak = passed, streak + 1 if passed == last else 1
                if streak >= probe["successThreshold" if passed else "failureThreshold"]:
                    yield passed
            await anyio.sleep_until(began + probe["periodSeconds"])

    async def _probe(self, kind: str, probe: Mapping[str, Any]) -> bool | None:
        """None if the back end was at fault, which says nothing about the container."""
        problem: Exception = Failed(f"no answer within {probe['timeoutSeconds']}s")
        with anyio.move_on_after(probe["timeoutSeconds"]):
            try:
                return await self._perform(probe)
            except Exception as error:
                problem = error
        self._warn("Unhealthy", f"{kind} probe", problem)
        return False if isinstance(problem, Failed) else None

    async def _perform(self, handler: Mapping[str, Any]) -> bool:
        await leader_deadline.confirm()
        handler = addressed(handler, self._slot.spec, self._group.addresses)
        if problem := await self._runtime.perform(self._run, handler):
            raise Failed(problem)
        return True

    def _warn(self, reason: str, what: str, problem: Exception) -> None:
        message = f"The {what} of container {self._slot.name} failed: {explain(problem)}"
        self._runtime.context.event(self._run.key, reason, message, warning=True)

    def _kill(self, why: str, probe: Mapping[str, Any]) -> None:
        if not self._group.stopping:
            grace = probe.get("terminationGracePeriodSeconds", self._group.grace)
            self._slot.condemn(why, grace, rerun=self._group.policy != "Never")
            self._changed()
