"""This module serves the Nodes that others create and delete, if they match a selector.

Each such Node has one task. It takes the Lease first (`lease/claim.py`), then writes the status,
and then has the pods worked on. When the Node is deleted, its pods are looked after until they are
gone too. When it stops matching, or turns out to have a kubelet, it is left as a stopped agent
would leave it. A Node that a kubelet or another provider has served before is never taken; see
`ownership.py`.

The watch cancels a task and clears up after it in one step, and may start the next task of that
name at once. So a cancelled task must change nothing more, and checks for that after each wait.
"""

import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import checkpoint_if_cancelled

from vknode.backend.hosted import HostedProvider
from vknode.errors import FatalError, ungrouped
from vknode.kube.connection import Connection
from vknode.kube.events import Recorder
from vknode.kube.objects import Object, annotations_of, uid_of
from vknode.node.controller import NodeController, NodeTiming
from vknode.node.desired import NodeOptions
from vknode.node.lease.claim import Claim, wait_for_first_lease, wait_for_silence
from vknode.node.nodes import Nodes, PodsByNode
from vknode.node.ownership import reason_not_to_manage
from vknode.node.schedule import RenewalSchedule
from vknode.podspec.label_selector import LabelSelector

_NO_LONGER_MATCHES = "it no longer matches"


@dataclass(frozen=True)
class NodeSelector:
    """This picks the Nodes to manage by their labels, and by one annotation if that is given."""

    labels: LabelSelector
    annotation: tuple[str, str] | None

    def matches(self, node: Object) -> bool:
        if self.annotation and self.annotation not in annotations_of(node).items():
            return False
        return self.labels.matches(node["metadata"].get("labels", {}))


class _NodeTask(NamedTuple):
    """This is the handle of the task that manages one Node. A re-created Node gets a new task."""

    node_uid: str
    scope: anyio.CancelScope


class ManagedNodes(Nodes):
    """This starts and stops nodes as matching Nodes come and go."""

    def __init__(
        self,
        connection: Connection,
        recorder: Recorder,
        provider: HostedProvider,
        options: NodeOptions,
        timing: NodeTiming,
        instance: str,
        pods: PodsByNode,
        selector: NodeSelector,
    ) -> None:
        super().__init__(connection, recorder, provider, options, timing, instance, pods)
        self._selector = selector
        # The provider sees these Nodes. One enters only when we have its Lease.
        self._nodes = provider.nodes
        self._group: TaskGroup | None = None  # set once the Nodes have been listed
        self._tasks: dict[str, _NodeTask] = {}
        self._not_ours: set[str] = set()  # the matching Nodes that the log has named as such

    def problems(self) -> list[str]:
        problems = super().problems()
        if not problems and not self._group:
            return ["listing nodes"]
        return problems

    async def _start(self, tasks: TaskGroup) -> None:
        self._group = tasks
        for name, node in self._informer.objects.items():
            self._changed(name, node)
        self.surveyed.set()  # each node is taken when its own Lease allows

    def _changed(self, name: str, node: Object | None) -> None:
        if not self._group:
            return  # `_start` goes through all that the first list has brought
        if not node:
            self._not_ours.discard(name)
            self._stop_task(name, "it was deleted")
            self._pods.release_when_empty(name)
            return

        reason_to_leave = self._reason_to_leave(name, node)
        task = self._tasks.get(name)
        if task and task.node_uid == uid_of(node) and not reason_to_leave:
            self._observe(name, node)
            return

        # A Node that has been replaced under the same name counts as no longer matching.
        self._stop_task(name, reason_to_leave or _NO_LONGER_MATCHES)
        self._pods.release(name)
        if not reason_to_leave:
            scope = anyio.CancelScope()
            self._tasks[name] = _NodeTask(uid_of(node), scope)
            self._group.start_soon(self._manage, name, scope)

    def _reason_to_leave(self, name: str, node: Object) -> str | None:
        """Return why a Node is not to be managed, or None. Warn once if it is another's."""
        if not self._selector.matches(node):
            self._not_ours.discard(name)
            return _NO_LONGER_MATCHES
        reason = reason_not_to_manage(node, self._shared.options)
        if not reason:
            self._not_ours.discard(name)
        elif name not in self._not_ours:
            self._not_ours.add(name)
            hint = "narrow the selector, or take such Nodes over with --adopt-node"
            self._log.warning("node.left_alone", node=name, cause=reason, hint=hint)
        return reason

    def _observe(self, name: str, node: Object) -> None:
        """Pass on a change of a Node whose task goes on."""
        if name in self._nodes:
            self._nodes[name] = node
        controller = self._controllers.get(name)
        if controller:
            controller.observe(node)

    def _stop_task(self, name: str, cause: str) -> None:
        """Cancel a Node's task, if it has one, and release the Lease if the Node still exists."""
        task = self._tasks.pop(name, None)
        if not task:
            return
        task.scope.cancel()
        controller = self._controllers.pop(name, None)
        was_taken = self._nodes.pop(name, None)
        if was_taken:
            self._log.info("node.let_go", node=name, cause=cause)
        if controller and self._group and self._find(name):
            self._group.start_soon(self._release, controller)

    async def _manage(self, name: str, scope: anyio.CancelScope) -> None:
        """Serve a Node until `scope` is cancelled, but stand back while another has its Lease."""
        with scope:
            await checkpoint_if_cancelled()
            await wait_for_first_lease(self._informer.objects[name])
            final_renewal = None
            while True:
                try:
                    with ungrouped():
                        await self._serve(name, final_renewal)
                except FatalError as error:
                    await checkpoint_if_cancelled()
                    self._stand_back(name, str(error))
                final_renewal = await wait_for_silence(self._shared.connection.requests, name)

    async def _serve(self, name: str, final_renewal: str | None) -> None:
        """Take a Node step by step, and keep it. Raises FatalError if another has the Lease."""
        await checkpoint_if_cancelled()
        claim = Claim(self._instance, partial(self._find, name), self._log, final_renewal)
        schedule = RenewalSchedule(phase=random.random(), log=self._log)
        controller = NodeController(name, self._shared, schedule, claim)
        self._controllers[name] = controller
        controller.observe(self._find(name))
        async with anyio.create_task_group() as tasks:
            controller.start_lease(tasks)
            assert controller.lease
            await controller.lease.healthy.wait(seen=0)  # its first change is to True
            await checkpoint_if_cancelled()

            self._nodes[name] = self._find(name)
            self._log.info("node.taken", node=name)
            controller.start_status(tasks)
            await claim.done.wait()
            await checkpoint_if_cancelled()

            self._pods.take(name, controller.lease.tenure)

    def _stand_back(self, name: str, cause: str) -> None:
        """Undo what `_serve` has done, now that somebody else turns out to have the Node."""
        self._pods.release(name)
        self._nodes.pop(name, None)
        del self._controllers[name]
        self._log.warning("node.left_alone", node=name, cause=cause)

    def _find(self, name: str) -> Object | None:
        return self._informer.objects.get(name)
