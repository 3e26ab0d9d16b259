"""Carrying out a hook, or one try of a probe. It only reports."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from vknode.concurrency.calls import Calls
from vknode.contract.run import Run
from vknode.errors import explain
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.handlers import Failed, completed
from vknode.telemetry import traces


@dataclass(frozen=True, slots=True)
class Checker:
    """For one attempt at one container."""

    runtime: ContainerRuntime
    calls: Calls
    run: Run
    spec: Mapping[str, Any]
    addresses: Callable[[], Sequence[str]]
    probe_counts: Counter[tuple[str, str, bool | None]]

    async def hook(self, name: str) -> bool:
        """Whether it succeeded."""
        try:
            with traces.span(name, {"k8s.container.name": self.run.container}):
                await self.perform(name, self.spec["lifecycle"][name])
        except Exception as error:
            self.warn(f"Failed{name[0].upper()}{name[1:]}Hook", f"{name} hook", error)
            return False
        return True

    async def perform(self, name: str, handler: Mapping[str, Any]) -> None:
        """Raises Failed if the container is at fault.

        It gets a task of its own, since a library such as grpclib may cancel its caller.
        """
        handler = completed(handler, self.spec, self.addresses())
        perform = partial(self.runtime.perform, self.run, handler)
        if problem := await self.calls.call((self.run.key, name), perform, math.inf):
            raise Failed(problem)

    def warn(self, reason: str, what: str, problem: Exception) -> None:
        message = f"The {what} of container {self.run.container} failed: {explain(problem)}"
        self.runtime.context.event(self.run.key, reason, message, warning=True)
