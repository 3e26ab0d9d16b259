"""The supervisor: creates the agent's components and runs them."""

from functools import partial
from importlib.metadata import version
from socket import socket
from typing import NamedTuple

import anyio
import structlog

from vknode.concurrency.supervise import supervise
from vknode.contract.provider import BaseProvider
from vknode.errors import FatalError, ungrouped
from vknode.kube.cluster import LOOPBACK_HINT, Cluster, wait_for_cluster
from vknode.kube.connection import REQUEST_DEADLINE, Connection, connect
from vknode.kube.events import Recorder
from vknode.kubelet_api.server import serve_kubelet_api
from vknode.node.election import Election
from vknode.node.managed import ManagedNodes
from vknode.node.nodes import Nodes
from vknode.node.own import OwnNodes
from vknode.plan import Plan, make_plan
from vknode.pods.controller import PodController
from vknode.pods.orphans import clear
from vknode.provider_client import ProviderClient
from vknode.settings.model import Settings
from vknode.telemetry import traces
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.health import health_server
from vknode.telemetry.logs import configure_logs
from vknode.telemetry.metrics import AGENT_INFO, BUILD_INFO, LEADER
from vknode.telemetry.watchdog import watch_event_loop

log = structlog.get_logger()

_RELEASE_DEADLINE = 0.3
_DELETIONS_PER_SECOND = 50
_CHECKS_PER_SECOND = 5000  # of nodes' readiness


async def serve(
    provider: type[BaseProvider] | None = None, settings: Settings | None = None
) -> None:
    """Run the agent until cancelled, on asyncio. It handles no signals.

    `provider` is a class; without one, the settings name it. Without settings, they come from the
    environment. Raises ConfigError before any request, or FatalError if the agent cannot go on.
    Logs go through structlog, which is set up from the settings unless you have configured it.
    """
    settings = settings or Settings()
    if not structlog.is_configured():
        configure_logs(settings.log_level, settings.log_format)
    await Agent(make_plan(provider, settings)).run()


def deletion_time(settings: Settings) -> float:
    """How long `--delete-node-on-exit` may take."""
    nodes = settings.nodes or sum(group.count for group in settings.node_groups)
    return 0.5 + nodes / _DELETIONS_PER_SECOND


class Work(NamedTuple):
    """The parts that know what runs on the nodes."""

    provider: ProviderClient
    pods: PodController


class Agent:
    def __init__(self, plan: Plan, *, local: bool = False) -> None:
        """`local` says that the API server is known to run on this host."""
        self._plan = plan
        self._local = local
        self._connect_failures = FailureLog("cluster.connect")
        self._election: Election | None = None
        self._nodes: Nodes | None = None
        self._cluster: Cluster | None = None
        self.work: Work | None = None
        """Set once the agent runs its nodes. A standby has none."""

    def problems(self) -> list[str]:
        """Why the agent is not ready."""
        part = self._nodes or self._election
        return part.problems() if part else [self._connect_failures.cause or "starting"]

    async def wait_ready(self) -> None:
        while self.problems():  # noqa: ASYNC110 (readiness is derived from many parts)
            await anyio.sleep(0.05 + len(self._plan.provider.node_names) / _CHECKS_PER_SECOND)

    async def run(self) -> None:
        plan, target = self._plan, self._plan.target
        log.info(
            "agent.starting",
            server=target.server,
            context=target.context,
            node=plan.settings.node_name,
            provider=plan.provider.name,
        )
        elects = "true" if plan.leader_lease else "false"
        AGENT_INFO.labels(plan.settings.node_name, plan.provider.name, elects).set(1)
        BUILD_INFO.labels(version("vknode")).set(1)
        heartbeat_deadline = min(REQUEST_DEADLINE, max(1, plan.timing.heartbeat_interval))
        with ungrouped(), traces.exporting():
            async with (
                connect(plan.current_target, heartbeat_deadline) as connection,
                health_server(plan.settings.metrics_addr, self.problems),
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(watch_event_loop)
                if plan.settings.startup_timeout:
                    tasks.start_soon(self._enforce_startup_timeout)
                cluster = self._cluster = await wait_for_cluster(
                    connection.requests, target, plan.settings.node_ip, self._connect_failures
                )
                if cluster.only_loopback and not self._local:
                    log.warning("node.loopback_address", hint=LOOPBACK_HINT)
                run_nodes = partial(self._bind_and_run_nodes, connection, cluster)
                if lease := plan.leader_lease:
                    self._election = Election(connection, lease, plan.election_timing)
                    await self._election.run(run_nodes)
                else:
                    await run_nodes()

    async def end_workloads(self, timeout: float) -> None:
        """Stop and remove every workload of a throwaway cluster. Call it after `run` has ended."""
        if (cluster := self._cluster) and self.work:
            provider = ProviderClient(self._plan.provider, cluster.uid, cluster.our_addresses)
            await clear(provider, self.work.pods.nodes, timeout)

    async def _bind_and_run_nodes(self, connection: Connection, cluster: Cluster) -> None:
        with self._plan.bind(cluster) as (sockets, port):
            await self._run_nodes(connection, cluster, sockets, port)

    async def _run_nodes(
        self, connection: Connection, cluster: Cluster, sockets: list[socket], port: int
    ) -> None:
        plan, client = self._plan, connection.requests
        provider = ProviderClient(plan.provider, cluster.uid, cluster.our_addresses)
        recorder, options = Recorder(client), plan.node_options(cluster, port)
        pod_options = plan.pod_options(options)
        pods = PodController(connection, recorder, provider, provider.nodes.get, pod_options)
        nodes: Nodes
        if selector := plan.node_selector:
            nodes = ManagedNodes(
                connection, recorder, provider, options, plan.timing, plan.instance, selector, pods
            )
        else:
            nodes = OwnNodes(connection, recorder, provider, options, plan.timing, plan.instance)
        self._nodes, self.work = nodes, Work(provider, pods)
        try:
            LEADER.set(1)
            async with provider.running(), anyio.create_task_group() as tasks:
                tasks.start_soon(supervise, "events", recorder.run)
                tasks.start_soon(pods.watch)
                await tasks.start(nodes.run, pods.informers)
                tasks.start_soon(_run_pods, nodes, pods)
                await serve_kubelet_api(
                    sockets, plan.server_options(cluster), client, provider, pods
                )
        except anyio.get_cancelled_exc_class():
            # Tell the next agent that it need not wait for our Leases to expire. In an election it
            # never waits, and may already be renewing them.
            if not plan.leader_lease:
                with anyio.move_on_after(_RELEASE_DEADLINE, shield=True):
                    await nodes.release()
            if plan.settings.delete_node_on_exit and isinstance(nodes, OwnNodes):
                with anyio.move_on_after(deletion_time(plan.settings), shield=True):
                    await nodes.delete()
            raise
        finally:
            self._nodes = None
            LEADER.set(0)

    async def _enforce_startup_timeout(self) -> None:
        with anyio.move_on_after(timeout := self._plan.settings.startup_timeout):
            return await self.wait_ready()
        raise FatalError(f"not ready within --startup-timeout ({timeout:g}s): {self.problems()[0]}")


async def _run_pods(nodes: Nodes, pods: PodController) -> None:
    await nodes.wait_for_handover()
    await pods.run()
