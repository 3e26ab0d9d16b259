"""Nodes that others create and delete. The agent is the kubelet of those that match a selector.

Each has one task. It takes the lease first, then writes the status, and then has the pods worked
on. When the Node is deleted, its pods are looked after until they are gone too. When it stops
matching, or turns out to have a kubelet, it is left as a stopped agent would leave it.
"""

import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled

from vknode.errors import FatalError, ungrouped
from vknode.kube.connection import Connection
from vknode.kube.events import Recorder
from vknode.kube.objects import Object, annotations_of, uid_of
from vknode.label_selector import LabelSelector
from vknode.node.claim import Claim, wait_for_first_lease, wait_for_silence
from vknode.node.controller import NodeController, NodeTiming
from vknode.node.desired import NodeOptions
from vknode.node.nodes import Nodes
from vknode.node.schedule import RenewalSchedule
from vknode.provider_client import ProviderClient


@dataclass(frozen=True)
class NodeSelector:
    labels: LabelSelector
    annotation: tuple[str, str] | None

    def matches(self, node: Object) -> bool:
        annotated = not self.annotation or self.annotation in annotations_of(node).items()
        return annotated and self.labels.matches(node["metadata"].get("labels", {}))


class PodsByNode(Protocol):
    def take(self, node: str) -> None: ...
    def release(self, node: str) -> None: ...
    def release_when_empty(self, node: str) -> None: ...


class _Task(NamedTuple):
    node_uid: str
    scope: anyio.CancelScope


class ManagedNodes(Nodes):
    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: ProviderClient,
        options: NodeOptions,
        timing: NodeTiming,
        instance: str,
        selector: NodeSelector,
        pods: PodsByNode,
    ) -> None:
        super().__init__(connection, recorder, provider, options, timing)
        self._instance = instance
        self._selector = selector
        self._pods = pods
        self._nodes = provider.nodes
        self._group: TaskGroup | None = None
        self._tasks: dict[str, _Task] = {}

    async def wait_for_handover(self) -> None:
        """Each node waits for its own."""

    def problems(self) -> list[str]:
        return super().problems() or ([] if self._group else ["listing nodes"])

    async def _start(self, tasks: TaskGroup) -> None:
        self._group = tasks
        for name, node in self._informer.objects.items():
            self._changed(name, node)

    def _changed(self, name: str, node: Object | None) -> None:
        if not self._group:
            return
        matching = node if node and self._selector.matches(node) else None
        if task := self._tasks.get(name):
            if matching and uid_of(matching) == task.node_uid:
                return self._observe(name, matching)
            self._tasks.pop(name).scope.cancel()
            self._let_go(name, "it no longer matches" if node else "it was deleted")
        if not node:
            return self._pods.release_when_empty(name)
        self._pods.release(name)
        if matching:
            task = self._tasks[name] = _Task(uid_of(matching), anyio.CancelScope())
            self._group.start_soon(self._manage, name, task.scope)

    def _observe(self, name: str, node: Object) -> None:
        if name in self._nodes:
            self._nodes[name] = node
        if controller := self._controllers.get(name):
            controller.observe(node)

    async def _manage(self, name: str, scope: anyio.CancelScope) -> None:
        with scope:
            await checkpoint_if_cancelled()
            await wait_for_first_lease(self._informer.objects[name])
            silent = None
            while True:
                try:
                    with ungrouped():
                        await self._serve(name, silent)
                except FatalError as error:
                    await checkpoint_if_cancelled()
                    self._pods.release(name)
                    self._nodes.pop(name, None)
                    del self._controllers[name]
                    self._log.warning("node.left_alone", node=name, cause=str(error))
                silent = await wait_for_silence(self._shared.connection.requests, name)

    async def _serve(self, name: str, silent: str | None) -> None:
        """Raises FatalError if another has the lease. A cancelled task must change nothing more."""
        await checkpoint_if_cancelled()
        find = partial(self._find, name)
        claim = Claim(self._instance, find, self._log, silent)
        schedule = RenewalSchedule(random.random(), self._log)
        controller = self._controllers[name] = NodeController(name, self._shared, schedule, claim)
        controller.observe(find())
        async with anyio.create_task_group() as tasks:
            controller.start_lease(tasks)
            assert controller.lease
            await controller.lease.healthy.wait(0)
            await checkpoint_if_cancelled()
            self._nodes[name] = find()
            self._log.info("node.taken", node=name)
            controller.start_status(tasks)
            await claim.done.wait()
            await checkpoint_if_cancelled()
            self._pods.take(name)

    def _let_go(self, name: str, cause: str) -> None:
        controller = self._controllers.pop(name, None)
        if self._nodes.pop(name, None):
            self._log.info("node.let_go", node=name, cause=cause)
        if controller and self._group and self._find(name):
            self._group.start_soon(self._release, controller)

    def _find(self, name: str) -> Object | None:
        return self._informer.objects.get(name)
