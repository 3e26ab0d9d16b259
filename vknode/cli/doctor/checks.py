"""The checks of `vknode doctor`, in the order in which they depend on each other.

They try what an agent would do as it starts, but leave nothing behind: each write is a dry run,
and the provider gets a temporary state directory. A check that fails reports that and lets the
others go on. Only a bad configuration, or an error from the cluster that no check expects, ends
them early. The last checks, of the cluster around the node, are in `surroundings.py`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from vknode.backend.hosted import HostedProvider, PingResult
from vknode.backend.runner import callbacks_without_pods
from vknode.cli.doctor.docker import routing_finding
from vknode.cli.doctor.finding import Finding
from vknode.cli.doctor.network import network_findings
from vknode.cli.doctor.permissions import (
    SECRET_PERMISSIONS,
    Permission,
    denied_part,
    required_permissions,
)
from vknode.cli.doctor.surroundings import Surroundings
from vknode.contract.network import NetworkConfig
from vknode.contract.node import NodeDescription
from vknode.errors import FatalError, explain, ungrouped
from vknode.kube.client import Client
from vknode.kube.cluster import LOOPBACK_HINT, Cluster, identify, is_node_identity, who_am_i
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.node.desired import desired_node
from vknode.node.lease import LEASES
from vknode.node.ownership import check_ownership, provider_id_conflict
from vknode.node.patch import new_node
from vknode.node.readiness import ALLOWED, Health
from vknode.node.registrations import NODES
from vknode.plan import Plan, make_plan, make_runner
from vknode.pods.outages import PERMISSION_FIX, WITHOUT_PERMISSION
from vknode.podspec.values import timestamp
from vknode.providers.docker.config import DockerConfig
from vknode.settings.model import Settings
from vknode.system import clock
from vknode.telemetry.health import health_server

_OLDEST_MINOR = 29
_FIRST_PING_FACTOR = 12  # the first ping may have to log in to the back end
_PATCH_PODS = Permission("pods", "patch")
_DRY_RUN = "?dryRun=All"
_GRANT = "apply deploy/base/rbac.yaml and use its ServiceAccount, or grant the same"
_NODE_RESTRICTION_FIX = (
    "a system:node identity registers only its own name, and labels in kubernetes.io"
    " or k8s.io only under node. and kubelet.; set others with kubectl label"
)


async def run_checks(settings: Settings, report: Callable[[Finding], None]) -> None:
    """Check an agent's settings against its cluster, and call `report` with each finding."""
    try:
        plan = make_plan(None, settings)
        report(Finding("ok", "configuration", f"provider {plan.provider.name}"))
        async with connect(plan.current_target) as connection:
            await _Checks(plan, connection.sessions, report).run()
    except FatalError as error:
        report(Finding("FAIL", "configuration", str(error), "see docs/configuration.md"))


class _Checks:
    """This runs the checks that need a connection to the cluster."""

    def __init__(self, plan: Plan, client: Client, report: Callable[[Finding], None]) -> None:
        self._plan = plan
        self._client = client
        self._report = report
        self._node = plan.provider.first_node

    async def run(self) -> None:
        plan = self._plan
        try:
            user = await self._check_connection()
            await self._check_permissions(user)
            cluster = await identify(self._client, plan.target, plan.settings.node_ip)
            self._check_version(cluster)
            self._check_address(cluster)
            await self._check_ports(cluster)
            await self._check_leases()
            plan.provider.state_directory(cluster.uid).check()
            # The provider gets another directory, so that the real one is neither made nor locked.
            with TemporaryDirectory() as directory:
                spec = replace(plan.provider, state_dir=Path(directory))
                provider = HostedProvider(spec, cluster.uid, cluster.our_addresses)
                await self._check_secret_permissions(user, provider)
                await self._check_outage_permission(user, provider)
                description = await self._check_provider(provider)
            if not plan.node_selector:  # with one, the agent registers no Node
                await self._check_registration(cluster, description)
            async for finding in Surroundings(plan, self._client, cluster).findings():
                self._report(finding)
        except (ApiError, OSError) as error:
            fix = "mend any failure above; check --kubeconfig, --context and the network"
            self._report(Finding("FAIL", "connection", explain(error), fix))

    async def _check_connection(self) -> str:
        """Report which cluster answers, and return the name of the user that it takes us for."""
        user = await who_am_i(self._client)
        target = self._plan.target
        self._report(Finding("ok", "connection", f"{target.server} ({target.context}) as {user}"))
        return user

    async def _check_permissions(self, user: str) -> None:
        missing = []
        for permission in required_permissions(self._plan, as_node=is_node_identity(user)):
            denied = await denied_part(self._client, permission)
            if denied:
                missing.append(denied)
        for permission in missing:
            self._report(Finding("FAIL", "permissions", f"{user} cannot {permission}", _GRANT))
        if not missing:
            self._report(Finding("ok", "permissions", "all that the agent needs"))

    def _check_version(self, cluster: Cluster) -> None:
        minor = int(cluster.version.split(".")[1])
        if minor >= _OLDEST_MINOR:
            self._report(Finding("ok", "version", cluster.version))
        else:
            fix = f"upgrade the cluster to 1.{_OLDEST_MINOR} or later"
            self._report(Finding("FAIL", "version", f"{cluster.version} is too old", fix))

    def _check_address(self, cluster: Cluster) -> None:
        if cluster.only_loopback:
            text = "the node's address is loopback"
            self._report(Finding("warn", "address", text, LOOPBACK_HINT))

    async def _check_ports(self, cluster: Cluster) -> None:
        """Check that the kubelet port and the metrics port are free, by taking them briefly."""
        try:
            with self._plan.bind(cluster):
                async with health_server(self._plan.settings.metrics_addr, list):
                    self._report(Finding("ok", "ports", "free"))
        except FatalError as error:
            self._report(Finding("FAIL", "ports", str(error), "or stop what is listening there"))

    async def _check_leases(self) -> None:
        if self._plan.settings.enable_node_lease:
            await self._check_lease(LEASES, self._node)
        leader_lease = self._plan.leader_lease
        if leader_lease:
            await self._check_lease(leader_lease.collection, leader_lease.name)

    async def _check_lease(self, collection: str, name: str) -> None:
        """Check that a Lease could be created, which shows that its namespace exists."""
        namespace = collection.split("/")[-2]  # the path ends in NAMESPACE/leases
        try:
            with suppress(Conflict):
                await self._client.create(collection + _DRY_RUN, {"metadata": {"name": name}})
            self._report(Finding("ok", "leases", f"namespace {namespace}"))
        except NotFound as error:
            fix = f"kubectl create namespace {namespace}"
            self._report(Finding("FAIL", "leases", str(error), fix))
        except ApiError as error:
            self._report(Finding("FAIL", "leases", str(error), _GRANT))

    async def _check_secret_permissions(self, user: str, provider: HostedProvider) -> None:
        """Check the access to Secrets and tokens, which a provider that mounts them must have."""
        capabilities = provider.capabilities
        if is_node_identity(user):
            return  # it gets that access pod by pod
        for permission in SECRET_PERMISSIONS:
            if await denied_part(self._client, permission):
                needed = capabilities.needs_files and capabilities.volume_kinds
                text = f"{user} cannot {permission}, so pods that need that will wait"
                fix = (
                    "read docs/security.md, then set rbac.secrets or add deploy/components/secrets"
                )
                self._report(Finding("FAIL" if needed else "warn", "permissions", text, fix))

    async def _check_outage_permission(self, user: str, provider: HostedProvider) -> None:
        """Check that the agent may patch pods, if its provider's runs outlast an outage."""
        if provider.capabilities.survives_outage and await denied_part(self._client, _PATCH_PODS):
            text = f"{user} cannot {_PATCH_PODS}, so {WITHOUT_PERMISSION}"
            self._report(Finding("warn", "permissions", text, PERMISSION_FIX))

    async def _check_provider(self, provider: HostedProvider) -> NodeDescription:
        """Start and ping the provider. Return its description of the node, or an empty one."""
        runner = make_runner(provider.client, callbacks_without_pods(lambda key, state: None))
        try:
            with ungrouped():
                async with provider.running(runner):
                    timeout = self._plan.settings.ping_timeout
                    await provider.ping(_FIRST_PING_FACTOR * timeout)
                    await provider.ping(timeout)
                    description = await runner.describe_node(self._node)
                    await self._check_network(provider)
        except Exception as error:
            fix = "check the back end and --provider-config"
            self._report(Finding("FAIL", "provider", explain(error), fix))
            return NodeDescription()
        self._report(Finding("ok", "provider", "it answers its ping"))
        return description

    async def _check_network(self, provider: HostedProvider) -> None:
        config = self._plan.provider.config
        if isinstance(config, DockerConfig):
            routing = await routing_finding(config)
            if routing:
                self._report(routing)
        elif isinstance(config, NetworkConfig):
            async for finding in network_findings(config, provider, self._client):
                self._report(finding)

    async def _check_registration(self, cluster: Cluster, description: NodeDescription) -> None:
        """Check that the agent could take its Node if that exists, or else create it."""
        options = self._plan.node_options(cluster, self._plan.settings.kubelet_port)
        healthy = Health(ping=PingResult(True), pods=ALLOWED, survives_outage=False)
        desired = desired_node(self._node, options, description, healthy)
        try:
            # The agent has no permission to get a Node, but it may list it.
            by_name = {"fieldSelector": f"metadata.name={self._node}"}
            existing = await self._client.get(NODES, by_name)
            for node in existing["items"]:
                check_ownership(node, options)
                conflict = provider_id_conflict(node, desired.chosen_provider_id)
                if conflict:
                    raise FatalError(conflict)
            # A dry run goes through the server's admission, NodeRestriction included.
            to_create = new_node(desired, timestamp(clock.now()))
            with suppress(Conflict):
                await self._client.create(NODES + _DRY_RUN, to_create)
            self._report(Finding("ok", "node", f"{self._node} can be registered"))
        except FatalError as error:
            cause, _, fix = str(error).partition(": ")
            self._report(Finding("FAIL", "node", cause, fix))
        except ApiError as error:
            by_node_restriction = "is not allowed to" in str(error)
            fix = _NODE_RESTRICTION_FIX if by_node_restriction else _GRANT
            self._report(Finding("FAIL", "node", str(error), fix))
