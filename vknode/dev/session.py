"""The agent and the add-ons, on a control plane that is running."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import ip_address

import anyio
from anyio.abc import TaskGroup

from vknode.agent import Agent
from vknode.contract.provider import BaseProvider
from vknode.dev import metrics_api, services, storage
from vknode.dev.control_plane import DevControlPlane
from vknode.dev.objects import follow
from vknode.dev.settings import CLEAR_DEADLINE, DevSettings
from vknode.errors import FatalError, ungrouped
from vknode.kube.connection import Connection, connect
from vknode.kube.errors import ApiError
from vknode.plan import Plan, make_plan
from vknode.providers.mock import MockProvider

_CHECK_INTERVAL = 0.5


@asynccontextmanager
async def session(
    provider: type[BaseProvider] | None, settings: DevSettings, plane: DevControlPlane
) -> AsyncIterator[None]:
    """Entered once the nodes are Ready. Raises FatalError if the agent or a component ends."""
    overrides: dict[str, object] = {
        "kubeconfig": plane.kubeconfig,
        "context": None,
        "state_dir": settings.state_dir or plane.directory / "state",
    }
    if "pod-api-server" not in settings.disable:
        overrides["pod_api_server"] = settings.pod_api_server or plane.address
    plan = make_plan(provider, settings.model_copy(update=overrides))
    agent = Agent(plan, local=True)
    try:
        with ungrouped():
            async with (
                connect(plan.current_target) as connection,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(agent.run)
                tasks.start_soon(_check_forever, plane)
                try:
                    await _start_add_ons(plan, settings.disable, connection, agent, plane, tasks)
                except ApiError as error:
                    raise FatalError(
                        f"cannot set up the cluster: {error}; see --disable"
                    ) from error
                await agent.wait_ready()
                yield
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await agent.end_workloads(CLEAR_DEADLINE)


async def _start_add_ons(
    plan: Plan,
    disabled: tuple[str, ...],
    connection: Connection,
    agent: Agent,
    plane: DevControlPlane,
    tasks: TaskGroup,
) -> None:
    """One that is turned off is also withdrawn, since a kept cluster may still have it."""
    client, simulated = connection.requests, issubclass(plan.provider.cls, MockProvider)
    if simulated and "storage" not in disabled:
        await storage.start(connection, tasks)
    else:
        await storage.withdraw(client)
    if simulated and "load-balancers" not in disabled:
        tasks.start_soon(follow, connection, services.SERVICES, services.give_address)
    on_loopback = all(ip_address(address).is_loopback for address in plan.settings.node_ip)
    if plan.provider.name == "process" and on_loopback:
        tasks.start_soon(follow, connection, services.SERVICES, services.explain_missing_endpoints)
    if "metrics-api" not in disabled:
        await tasks.start(metrics_api.serve, client, agent, plane.directory)
    else:
        await metrics_api.withdraw(client)


async def _check_forever(plane: DevControlPlane) -> None:
    while True:
        plane.check()
        await anyio.sleep(_CHECK_INTERVAL)
