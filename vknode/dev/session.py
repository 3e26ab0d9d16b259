"""The agent and the add-ons, on a control plane whose API server is running.

They all run in one task group, beside a task that watches the control plane's components. So the
failure of any one ends the session. Unlike `vknode run`, a session stops its workloads when it
ends, since their cluster goes with it.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio
from anyio.abc import TaskGroup

from vknode.agent import Agent
from vknode.backend.loading import ProviderSpec
from vknode.dev import egress, metrics_api, services, stand_in, storage
from vknode.dev.aggregated import tls_for_api_server_only
from vknode.dev.blueprint import Blueprint
from vknode.dev.control_plane.plane import MADE_BY_CONTROLLERS, START_TIMEOUT, ControlPlane
from vknode.dev.kept_nodes import KeptNodes, keep_only
from vknode.dev.load import load
from vknode.dev.local_processes import LoopbackProcesses
from vknode.dev.objects import follow
from vknode.dev.passing_over import PassingOver, put_all_back, skip_all
from vknode.dev.pod_tools import try_tools
from vknode.dev.real_pods import MockWithRealPods
from vknode.dev.router import Router
from vknode.dev.settings import CLEAR_DEADLINE
from vknode.dev.webhooks import SkipPolicy
from vknode.errors import FatalError, ungrouped
from vknode.kube.connection import Connection, connect
from vknode.kube.errors import ApiError
from vknode.plan import Plan, make_plan
from vknode.providers.process import ProcessProvider
from vknode.providers.process.config import ProcessConfig
from vknode.system.addresses import is_loopback

_CHECK_INTERVAL = 0.5
_POLL_INTERVAL = 0.05
# Many an operator writes its certificate to a Secret, and waits for that to show in its own volume.
_RESYNC_WITH_REAL_PODS = 10


@asynccontextmanager
async def session(blueprint: Blueprint, plane: ControlPlane) -> AsyncIterator[None]:
    """Run the agent and the add-ons during a block, which is entered once the nodes are Ready.

    Raises FatalError if the agent or a component of the control plane ends.
    """
    plan = await _plan_for(blueprint, plane)
    agent: Agent | None = None
    try:
        with ungrouped():
            async with (
                connect(plan.current_target) as connection,
                stand_in.listening(tls_for_api_server_only(plane._directory)) as stand_in_port,
                anyio.create_task_group() as tasks,
            ):
                router = Router(
                    connection.requests, lambda: agent.work if agent else None, stand_in_port
                )
                agent = Agent(replace(plan, router=router.dial))
                tasks.start_soon(_check_forever, plane)
                await tasks.start(egress.serve, plane._egress_socket, router.dial)
                try:
                    with ungrouped():
                        await _Launch(blueprint, plan, plane, connection, agent, tasks).run()
                except ApiError as error:
                    raise FatalError(
                        f"cannot set up the cluster: {error}; see --disable"
                    ) from error
                yield
                tasks.cancel_scope.cancel()
    finally:
        if agent:
            with anyio.CancelScope(shield=True):
                await agent.end_workloads(CLEAR_DEADLINE)


class _Launch:
    """These are the steps from a bare API server to a cluster that is ready for use."""

    def __init__(
        self,
        blueprint: Blueprint,
        plan: Plan,
        plane: ControlPlane,
        connection: Connection,
        agent: Agent,
        tasks: TaskGroup,
    ) -> None:
        self._blueprint = blueprint
        self._own_nodes = plan.provider.node_names
        self._plane = plane
        self._directory = plane._directory
        self._connection = connection
        self._client = connection.requests
        self._agent = agent
        self._tasks = tasks
        self._policy = SkipPolicy(self._client)
        self._were_real: set[str] = set()

    async def run(self) -> None:
        await self._prepare_objects()
        self._plane._start_controllers()
        self._tasks.start_soon(self._agent.run)
        await self._start_add_ons()
        await self._agent.wait_ready()
        if self._blueprint.passes_over:
            await self._start_passing_over()
        await self._wait_for_controllers()

    async def _prepare_objects(self) -> None:
        """Make the changes that no controller may see half done."""
        blueprint = self._blueprint
        if blueprint.passes_over:
            await self._policy.install()
            self._were_real = await skip_all(self._client)
        elif blueprint.settings.cluster_dir:
            await put_all_back(self._client, self._directory)
        if blueprint.settings.cluster_dir:
            wanted = KeptNodes(self._own_nodes, blueprint.has_loaded_nodes)
            await keep_only(self._client, self._directory, wanted)
        if blueprint.dump:
            await load(self._client, blueprint.dump, self._own_nodes)
            if blueprint.passes_over:
                await skip_all(self._client)

    async def _start_add_ons(self) -> None:
        """Start the add-ons that are on, and withdraw the others, which a kept cluster may have."""
        disabled = self._blueprint.settings.disable
        # Volumes that begin as nothing, and addresses that lead nowhere, only suit the mock.
        is_mock = self._blueprint.is_mock

        if is_mock and "storage" not in disabled:
            root = self._directory / "volumes"
            await storage.start(self._connection, self._tasks, root, self._agent)
        else:
            await storage.withdraw(self._client)

        if is_mock and "load-balancers" not in disabled:
            self._tasks.start_soon(
                follow, self._connection, services.SERVICES, services.give_address
            )

        if "metrics-api" not in disabled:
            await self._tasks.start(metrics_api.serve, self._client, self._agent, self._directory)
        else:
            await metrics_api.withdraw(self._client)

    async def _wait_for_controllers(self) -> None:
        with anyio.move_on_after(START_TIMEOUT):
            for path in MADE_BY_CONTROLLERS:
                while not await self._client.find(path):  # noqa: ASYNC110 (it is needed once)
                    await anyio.sleep(_POLL_INTERVAL)
            return
        raise self._plane._not_ready("kube-controller-manager")

    async def _start_passing_over(self) -> None:
        work = self._agent.work
        assert work
        passing_over = PassingOver(
            self._connection, work, self._policy, self._directory, self._were_real
        )
        self._tasks.start_soon(passing_over.run)
        await passing_over.has_caught_up.wait()
        await self._policy.wait_until_in_force()


async def _plan_for(blueprint: Blueprint, plane: ControlPlane) -> Plan:
    """Return the plan of an agent that serves this control plane, as its administrator."""
    settings = blueprint.settings
    overrides: dict[str, object] = {
        "kubeconfig": plane.kubeconfig,
        "context": None,
        "state_dir": settings.state_dir or plane._directory / "state",
    }
    if "pod-api-server" not in settings.disable:
        overrides["pod_api_server"] = settings.pod_api_server or plane._address
    if blueprint.tools is not None and "full_resync_period" not in settings.model_fields_set:
        overrides["full_resync_period"] = _RESYNC_WITH_REAL_PODS
    plan = make_plan(blueprint.provider, settings.model_copy(update=overrides))

    spec = _without_sandbox(plan.provider)
    if blueprint.tools is not None:
        create = partial(MockWithRealPods, tools=await try_tools(blueprint.tools))
        # The state directory belongs to this name, which stays when the nodes change.
        spec = replace(spec, create=create, first_node=settings.node_name)
    elif spec.cls is ProcessProvider and all(is_loopback(str(ip)) for ip in settings.node_ip):
        spec = replace(spec, create=LoopbackProcesses)
    return replace(plan, own_cluster=True, looks_real=blueprint.is_mock, provider=spec)


def _without_sandbox(spec: ProviderSpec) -> ProviderSpec:
    """Turn off the sandbox of the `process` provider, unless the user has chosen an isolation.

    The cluster is the user's own, and its pods run the user's files.
    """
    config = spec.config
    if not isinstance(config, ProcessConfig) or "isolation" in config.model_fields_set:
        return spec
    return replace(spec, config=config.model_copy(update={"isolation": "none"}))


async def _check_forever(plane: ControlPlane) -> None:
    """Raise FatalError as soon as a component of the control plane has exited."""
    while True:
        plane._check()
        await anyio.sleep(_CHECK_INTERVAL)
