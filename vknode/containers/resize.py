"""Giving the containers of a live pod the requests and limits that the node has granted it.

`pods/resize.py` decides what is granted. A container that is not running gets that at its next
start. One that runs is resized by the runtime, or is restarted if its `resizePolicy` says so.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import anyio

from vknode.backend.rules.retries import CONTAINER_STOP
from vknode.backend.runner import RunnerCallbacks
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.containers import transitions
from vknode.containers.pod_containers import PodContainers
from vknode.containers.runtime_client import RuntimeClient
from vknode.containers.state import Alive, ContainerState, Idle, KillRequest
from vknode.contract.run import Run
from vknode.errors import explain
from vknode.podspec.resources import ResourcesByName, without_resize


class ResizingPod(Protocol):
    """This is what a resize needs of its pod's worker."""

    run: Run
    progress: Notifier

    @property
    def containers(self) -> PodContainers: ...
    def set_state(self, position: int, state: ContainerState) -> None: ...
    def run_of(self, position: int, attempt: int) -> Run: ...
    def announce(self) -> None: ...


class Resize:
    """Brings one pod's containers from the resources that they have to those that are granted."""

    def __init__(
        self,
        worker: ResizingPod,
        runtime: RuntimeClient,
        callbacks: RunnerCallbacks,
        present: ResourcesByName,
    ) -> None:
        self._worker = worker
        self._runtime = runtime
        self._callbacks = callbacks
        self.granted: ResourcesByName = {}
        self.present = present
        """These are the resources that each container really has, if it has been started."""
        self.error = ""
        self.scope: anyio.CancelScope | None = None
        """This is set while `run` is due or running."""

    async def run(self) -> None:
        """Work until every container has what is granted, which may change meanwhile."""
        assert self.scope
        with self.scope:
            failure_count = 0
            while pending := self._pending():
                errors = [await self._try(position, name) for position, name in pending]
                self.error = "; ".join(filter(None, errors))
                self._worker.announce()
                if self.error:
                    await self._back_off(failure_count)
                    failure_count += 1
        self.scope = None
        self.error = ""
        self._worker.announce()

    def _pending(self) -> list[tuple[int, str]]:
        names = [spec["name"] for spec in self._worker.containers.specs]
        return [
            (position, name)
            for position, name in enumerate(names)
            if name in self.granted and self.granted[name] != self.present.get(name)
        ]

    async def _back_off(self, failure_count: int) -> None:
        """Wait for the next try, which a new grant brings forward."""
        granted = self.granted
        changes = Changes(self._worker.progress)
        with anyio.CancelScope(
            deadline=CONTAINER_STOP.next_try(failure_count, anyio.current_time())
        ):
            while self.granted == granted:
                await changes.wait()

    async def _try(self, position: int, name: str) -> str:
        """Resize one container, and return the error if that fails."""
        state = await self._settled(position)
        wanted = self.granted[name]
        if isinstance(state, Alive):
            spec = self._worker.containers.specs[position]
            if _needs_restart(spec, self.present.get(name, wanted), wanted):
                await self._restart(position, state)
            else:
                try:
                    await self._resize_in_place(position, state)
                except Exception as error:
                    return f"container {name}: {explain(error)}"
        self.present = {**self.present, name: wanted}
        return ""

    async def _settled(self, position: int) -> Idle | Alive:
        """Wait until a container is being neither started nor stopped."""
        changes = Changes(self._worker.progress)
        while True:
            state = self._worker.containers.states[position]
            if isinstance(state, Idle) or (isinstance(state, Alive) and not state.kill):
                return state
            await changes.wait()

    async def _restart(self, position: int, state: Alive) -> None:
        kill_at = anyio.current_time() + self._worker.containers.grace
        request = KillRequest(at=kill_at, why="it must restart to be resized", rerun=True)
        self._worker.set_state(position, transitions.killing(state, request))
        await self._settled(position)

    async def _resize_in_place(self, position: int, state: Alive) -> None:
        run = self._worker.run_of(position, state.attempt)
        assert run.manifest
        run = replace(run, manifest=without_resize(run.manifest, self.granted))
        pod = await self._callbacks.resolve(replace(run, container=""), ())
        await self._runtime.client.call_about(self._runtime.runtime.resize, run, pod)


def _needs_restart(spec: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    for policy in spec.get("resizePolicy", ()):
        resource = policy["resourceName"]
        is_changed = any(
            old.get(bound, {}).get(resource) != new.get(bound, {}).get(resource)
            for bound in ("requests", "limits")
        )
        if is_changed and policy["restartPolicy"] == "RestartContainer":
            return True
    return False
