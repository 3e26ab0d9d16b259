"""The supervisor, which creates the agent's parts and runs them. Start reading vknode here.

`Agent._run_nodes` is the whole program on one screen. Around it are the connection, the election,
and the drain when the agent stops. `plan.py` has turned the settings into what each part needs.
The story goes on in `node/` for heartbeats, and in `pods/controller.py` for pods.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from socket import socket
from typing import NamedTuple

import anyio
import structlog

from vknode.backend.hosted import HostedProvider
from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.concurrency.supervise import supervise
from vknode.concurrency.wind_down import run_with_wind_down
from vknode.contract.provider import BaseProvider
from vknode.errors import FatalError, ungrouped
from vknode.kube.cluster import LOOPBACK_HINT, Cluster, wait_for_cluster
from vknode.kube.connection import REQUEST_DEADLINE, Connection, connect
from vknode.kube.events import Recorder
from vknode.kubelet_api.server import serve_kubelet_api
from vknode.node.election import Election
from vknode.node.managed import ManagedNodes
from vknode.node.nodes import Nodes, release_time
from vknode.node.own import OwnNodes
from vknode.plan import Plan, make_plan, make_runner
from vknode.pods.controller import PodController
from vknode.pods.orphans import clear
from vknode.services.controller import PodServices
from vknode.settings.model import Settings
from vknode.settings.types import MOST_NODES
from vknode.telemetry import traces
from vknode.telemetry.failures import FailureLog
from vknode.telemetry.health import health_server
from vknode.telemetry.logs import configure_logs
from vknode.telemetry.metrics import AGENT_INFO, BUILD_INFO, LEADER
from vknode.telemetry.watchdog import watch_event_loop

log = structlog.get_logger()

_CLEAR_TIME = 10  # for the workloads of Nodes that have been deleted
_SURVEY_WAIT = 1
_LEAST_DELETION_TIME = 5
_DELETIONS_PER_SECOND = 50
_LEAST_READINESS_PAUSE = 0.05
_READINESS_CHECKS_PER_SECOND = 5000  # each node is one check


async def serve(
    provider: type[BaseProvider] | None = None, settings: Settings | None = None
) -> None:
    """Run the agent until cancelled, on asyncio. It handles no signals.

    `provider` is a class; without one, the settings name it. Without settings, they come from the
    environment. Raises ConfigError before any request, or FatalError if the agent cannot go on.
    Once cancelled, it takes up to `drain_timeout` to finish the starts that it has begun.
    Logs go through structlog, which is set up from the settings unless you have configured it.
    """
    settings = settings or Settings()
    if not structlog.is_configured():
        configure_logs(settings.log_level, settings.log_format)
    await Agent(make_plan(provider, settings)).run()


class Work(NamedTuple):
    """These are the parts that know what runs on the nodes."""

    provider: HostedProvider
    pods: PodController
    services: PodServices


class Agent:
    """Runs the nodes of one plan, once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._connect_failures = FailureLog("cluster.connect")
        self._election: Election | None = None
        self._nodes: Nodes | None = None
        self._cluster: Cluster | None = None
        self._deletion_failure: FatalError | None = None
        self._hurry = Broadcast(plan.own_cluster)  # the workloads of `dev` end with it anyway
        self.work: Work | None = None
        """This is set once the agent runs its nodes. A standby has none."""

    async def run(self) -> None:
        """Run until cancelled, and then drain. Leases are renewed until the drain is over."""
        try:
            await run_with_wind_down(self._connect_and_run, self._drain)
        finally:
            # Raised any earlier, it would give way to the cancellation at the next await.
            if self._deletion_failure:
                raise self._deletion_failure

    def hurry(self) -> None:
        """Cut the drain short. Starts that it leaves unknown are handled as after a crash."""
        self._hurry.set(True)

    def problems(self) -> list[str]:
        """Return the reasons why the agent is not ready."""
        part = self._nodes or self._election
        if part:
            return part.problems()
        return [self._connect_failures.cause or "starting"]

    async def wait_ready(self) -> None:
        node_count = len(self._plan.provider.node_names)
        pause = _LEAST_READINESS_PAUSE + node_count / _READINESS_CHECKS_PER_SECOND
        while self.problems():  # noqa: ASYNC110 (readiness is derived from many parts)
            await anyio.sleep(pause)

    async def end_workloads(self, timeout: float) -> None:
        """Stop and remove every workload of the agent's nodes, once work on pods has ended."""
        cluster = self._cluster
        if cluster and self.work:
            provider = HostedProvider(self._plan.provider, cluster.uid, cluster.our_addresses)
            await clear(provider, make_runner, self.work.pods.nodes, timeout)

    async def _connect_and_run(self) -> None:
        plan = self._plan
        _announce_start(plan)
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
                cluster = await wait_for_cluster(
                    connection.requests, plan.target, plan.settings.node_ip, self._connect_failures
                )
                self._cluster = cluster
                if cluster.only_loopback and not plan.own_cluster:
                    log.warning("node.loopback_address", hint=LOOPBACK_HINT)
                run_nodes = partial(self._bind_and_run_nodes, connection, cluster)
                if plan.leader_lease:
                    self._election = Election(connection, plan.leader_lease, plan.election_timing)
                    lead = partial(run_with_wind_down, run_nodes, self._finish_starts)
                    await self._election.run(lead)
                else:
                    await run_nodes()

    async def _bind_and_run_nodes(self, connection: Connection, cluster: Cluster) -> None:
        with self._plan.bind(cluster) as (sockets, port), self._plan.claim_instance() as instance:
            await self._run_nodes(connection, cluster, instance, sockets, port)

    async def _run_nodes(
        self,
        connection: Connection,
        cluster: Cluster,
        instance: str,
        sockets: list[socket],
        port: int,
    ) -> None:
        plan = self._plan
        client = connection.requests
        provider = HostedProvider(plan.provider, cluster.uid, cluster.our_addresses)
        recorder = Recorder(client)
        options = plan.node_options(cluster, port, provider.capabilities)
        pods = PodController(connection, recorder, provider, make_runner, plan.pod_options(options))
        services = PodServices(connection, provider, pods, plan.service_options(cluster))
        nodes: Nodes
        selector = plan.node_selector
        if selector:
            nodes = ManagedNodes(
                connection, recorder, provider, options, plan.timing, instance, pods, selector
            )
        else:
            nodes = OwnNodes(connection, recorder, provider, options, plan.timing, instance, pods)
        self._nodes = nodes
        self.work = Work(provider, pods, services)
        try:
            LEADER.set(1)
            async with provider.running(pods.runner), anyio.create_task_group() as tasks:
                tasks.start_soon(supervise, "events", recorder.run)
                tasks.start_soon(pods.watch)
                tasks.start_soon(_notice_kindnet, cluster, nodes, pods)
                await tasks.start(nodes.run, pods.informers)
                tasks.start_soon(_run_pods, nodes, pods)
                tasks.start_soon(services.run)
                with anyio.move_on_after(_SURVEY_WAIT):  # so that callers find the pods
                    await nodes.surveyed.wait()
                server_options = plan.server_options(cluster)
                await serve_kubelet_api(sockets, server_options, client, provider, pods, nodes.warn)
        except anyio.get_cancelled_exc_class():
            await self._leave(nodes)
            raise
        finally:
            self._nodes = None
            LEADER.set(0)

    async def _enforce_startup_timeout(self) -> None:
        timeout = self._plan.settings.startup_timeout
        with anyio.move_on_after(timeout):
            await self.wait_ready()
            return
        raise FatalError(f"not ready within --startup-timeout ({timeout:g}s): {self.problems()[0]}")

    async def _drain(self) -> None:
        if self._nodes and self.work:
            await self._wind_down(partial(_drain, self.work), self._plan.settings.drain_timeout)
        self.hurry()

    async def _finish_starts(self) -> None:
        """Let a deposed leader's starts finish. It may write nothing, but its successor adopts."""
        settings = self._plan.settings
        if self._nodes and self.work:
            timeout = min(settings.drain_timeout, settings.leader_elect_lease_duration)
            await self._wind_down(self.work.pods.finish_starts, timeout)

    async def _wind_down(self, wait: Callable[[], Awaitable[None]], timeout: float) -> None:
        """Await `wait` until the timeout, or until the agent is told to hurry."""
        if self._hurry.value:
            return
        log.info("agent.draining", timeout=timeout)

        async def give_up() -> None:
            await Changes(self._hurry).wait(0 if self._hurry.value else timeout)
            log.warning("agent.drain_cut_short", hint="some starts are handled as after a crash")
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(give_up)
            await wait()
            tasks.cancel_scope.cancel()

    async def _leave(self, nodes: Nodes) -> None:
        """Hand the nodes over, or delete them, once their tasks have been cancelled."""
        # Tell the next agent that it need not wait for our Leases to expire. In an election it
        # never waits, and may already be renewing them.
        if not self._plan.leader_lease:
            await nodes.release()
        if self._plan.settings.delete_node_on_exit and isinstance(nodes, OwnNodes):
            with anyio.CancelScope(shield=True):
                await self._delete(nodes)

    async def _delete(self, nodes: OwnNodes) -> None:
        try:
            await nodes.delete(_deletion_time(self._plan.settings))
        except FatalError as error:
            self._deletion_failure = error
        else:  # their pods are lost, and no agent may ever look for these runs again
            await self.end_workloads(_CLEAR_TIME)


def clean_up_time(settings: Settings) -> float:
    """Return how long a stopping agent may take after its drain."""
    is_managing = settings.manage_nodes or settings.manage_nodes_annotation
    releasing = release_time(MOST_NODES if is_managing else _count_nodes(settings))
    if not settings.delete_node_on_exit:
        return releasing
    return releasing + _deletion_time(settings) + _CLEAR_TIME


def _deletion_time(settings: Settings) -> float:
    return _LEAST_DELETION_TIME + _count_nodes(settings) / _DELETIONS_PER_SECOND


def _count_nodes(settings: Settings) -> int:
    return settings.nodes or len(settings.groups_by_node) or 1


def _announce_start(plan: Plan) -> None:
    log.info(
        "agent.starting",
        server=plan.target.server,
        context=plan.target.context,
        node=plan.settings.node_name,
        provider=plan.provider.name,
    )
    elects = "true" if plan.leader_lease else "false"
    AGENT_INFO.labels(plan.settings.node_name, plan.provider.name, elects).set(1)
    BUILD_INFO.labels(version("vknode")).set(1)


async def _notice_kindnet(cluster: Cluster, nodes: Nodes, pods: PodController) -> None:
    """Tell the nodes of kindnet. A node's own identity sees it only once a pod of it lands here."""
    if not cluster.has_kindnet:
        await pods.saw_kindnet.wait()
    nodes.notice_kindnet()


async def _drain(work: Work) -> None:
    """Finish the starts, and meanwhile have Services send nothing more to our relay."""
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(work.services.withdraw)
        await work.pods.drain()


async def _run_pods(nodes: Nodes, pods: PodController) -> None:
    await nodes.surveyed.wait()
    await pods.run()
