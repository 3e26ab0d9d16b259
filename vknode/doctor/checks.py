"""The checks of `vknode doctor`, in dependency order."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from vknode import clock
from vknode.contract.node import NodeDescription
from vknode.doctor.permissions import SECRET_PERMISSIONS, denied_part, required_permissions
from vknode.errors import FatalError, explain, ungrouped
from vknode.kube.client import Client
from vknode.kube.cluster import LOOPBACK_HINT, Cluster, identify
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.node.controller import check_ownership
from vknode.node.desired import desired_node
from vknode.node.lease import LEASES
from vknode.node.managed import NodeSelector
from vknode.node.patch import new_node
from vknode.node.readiness import ALLOWED, Health
from vknode.node.status import NODES
from vknode.plan import Plan, make_plan
from vknode.provider_client import PingResult, ProviderClient
from vknode.settings.model import Settings
from vknode.telemetry.health import health_server
from vknode.values import timestamp

_OLDEST_MINOR = 29
_FIRST_PING_FACTOR = 12  # the first ping may have to log in to the back end
_DRY_RUN = "?dryRun=All"
_GRANT = "apply deploy/base/rbac.yaml and use its ServiceAccount, or grant the same"


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str
    fix: str = ""


async def run_checks(settings: Settings, report: Callable[[Finding], None]) -> None:
    try:
        plan = make_plan(None, settings)
        report(Finding("ok", "configuration", f"provider {plan.provider.name}"))
        async with connect(plan.current_target) as connection:
            await _Checks(plan, connection.requests, report).run()
    except FatalError as error:
        report(Finding("FAIL", "configuration", str(error), "see docs/configuration.md"))


class _Checks:
    def __init__(self, plan: Plan, client: Client, report: Callable[[Finding], None]) -> None:
        self._plan = plan
        self._client = client
        self._report = report
        self._node = plan.provider.first_node

    async def run(self) -> None:
        plan = self._plan
        try:
            user = await self._connection()
            await self._permissions(user)
            cluster = await identify(self._client, plan.target, plan.settings.node_ip)
            self._version(cluster)
            await self._ports(cluster)
            await self._namespaces()
            plan.provider.state_directory(cluster.uid).check()
            with (
                TemporaryDirectory() as directory
            ):  # so that the real one is neither made nor locked
                spec = replace(plan.provider, state_dir=Path(directory))
                provider = ProviderClient(spec, cluster.uid, cluster.our_addresses)
                await self._secrets(user, provider)
                description = await self._provider(provider)
            if selector := plan.node_selector:
                await self._matching_nodes(selector)
            else:
                await self._registration(cluster, description)
        except (ApiError, OSError) as error:
            fix = "mend any failure above; check --kubeconfig, --context and the network"
            self._report(Finding("FAIL", "connection", explain(error), fix))

    async def _ports(self, cluster: Cluster) -> None:
        if cluster.only_loopback:
            self._report(
                Finding("warn", "address", "the node's address is loopback", LOOPBACK_HINT)
            )
        try:
            with self._plan.bind(cluster):
                async with health_server(self._plan.settings.metrics_addr, list):
                    self._report(Finding("ok", "ports", "free"))
        except FatalError as error:
            self._report(Finding("FAIL", "ports", str(error), "or stop what is listening there"))

    async def _connection(self) -> str:
        review = await self._client.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        user, target = str(review["status"]["userInfo"]["username"]), self._plan.target
        self._report(Finding("ok", "connection", f"{target.server} ({target.context}) as {user}"))
        return user

    def _version(self, cluster: Cluster) -> None:
        if int(cluster.version.split(".")[1]) >= _OLDEST_MINOR:
            self._report(Finding("ok", "version", cluster.version))
        else:
            fix = f"upgrade the cluster to 1.{_OLDEST_MINOR} or later"
            self._report(Finding("FAIL", "version", f"{cluster.version} is too old", fix))

    async def _permissions(self, user: str) -> None:
        permissions = required_permissions(self._plan, as_node=_is_node(user))
        missing = [
            part
            for permission in permissions
            if (part := await denied_part(self._client, permission))
        ]
        for permission in missing:
            self._report(Finding("FAIL", "permissions", f"{user} cannot {permission}", _GRANT))
        if not missing:
            self._report(Finding("ok", "permissions", "all that the agent needs"))

    async def _secrets(self, user: str, provider: ProviderClient) -> None:
        declared = provider.declared
        for permission in () if _is_node(user) else SECRET_PERMISSIONS:
            if await denied_part(self._client, permission):
                needed = declared.needs_files and declared.volume_kinds
                text = f"{user} cannot {permission}, so pods that need that will wait"
                fix = "add deploy/components/secrets, after reading docs/security.md"
                self._report(Finding("FAIL" if needed else "warn", "permissions", text, fix))

    async def _namespaces(self) -> None:
        leases = [(LEASES, self._node)] if self._plan.settings.enable_node_lease else []
        if leader := self._plan.leader_lease:
            leases.append((leader.collection, leader.name))
        for collection, name in leases:
            namespace = collection.split("/")[-2]
            try:
                with suppress(Conflict):
                    await self._client.create(collection + _DRY_RUN, {"metadata": {"name": name}})
                self._report(Finding("ok", "leases", f"namespace {namespace}"))
            except ApiError as error:
                absent = isinstance(error, NotFound)
                fix = f"kubectl create namespace {namespace}" if absent else _GRANT
                self._report(Finding("FAIL", "leases", str(error), fix))

    async def _provider(self, provider: ProviderClient) -> NodeDescription:
        try:
            with ungrouped():
                async with provider.running():
                    timeout = self._plan.settings.ping_timeout
                    await provider.ping(_FIRST_PING_FACTOR * timeout)
                    await provider.ping(timeout)
                    description = await provider.describe_node(self._node)
        except Exception as error:
            fix = "check the back end and --provider-config"
            self._report(Finding("FAIL", "provider", explain(error), fix))
            return NodeDescription()
        self._report(Finding("ok", "provider", "it answers its ping"))
        return description

    async def _matching_nodes(self, selector: NodeSelector) -> None:
        nodes = (await self._client.get(NODES))["items"] or ()
        count = sum(map(selector.matches, nodes))
        self._report(Finding("ok", "nodes", f"{count} of {len(nodes)} match the selector"))

    async def _registration(self, cluster: Cluster, description: NodeDescription) -> None:
        """A dry run goes through the server's admission, NodeRestriction included."""
        options = self._plan.node_options(cluster, self._plan.settings.kubelet_port)
        healthy = Health(ping=PingResult(True), pods=ALLOWED, survives_outage=False)
        desired = desired_node(self._node, options, description, healthy)
        try:
            current = await self._client.get(
                NODES, {"fieldSelector": f"metadata.name={self._node}"}
            )
            for node in current["items"]:
                check_ownership(node, options)
            with suppress(Conflict):
                await self._client.create(
                    NODES + _DRY_RUN, new_node(desired, timestamp(clock.now()))
                )
            self._report(Finding("ok", "node", f"{self._node} can be registered"))
        except FatalError as error:
            self._report(Finding("FAIL", "node", *str(error).split(": ", 1)))
        except ApiError as error:
            fix = (
                "a system:node identity registers only its own name, and labels in kubernetes.io"
                " or k8s.io only under node. and kubelet.; set others with kubectl label"
                if "is not allowed to" in str(error)
                else _GRANT
            )
            self._report(Finding("FAIL", "node", str(error), fix))


def _is_node(user: str) -> bool:
    return user.startswith("system:node:")
