"""Turning the settings into what each part of the agent needs, so that no part sees them all.

All checking of the settings ends here, before any request. `agent.py` then carries the plan out.
"""

import hashlib
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from socket import gethostname, socket
from typing import Literal

from vknode.backend.capabilities import Capabilities
from vknode.backend.client import ProviderClient
from vknode.backend.loading import ProviderSpec, provider_spec
from vknode.backend.runner import PodRunner, RunnerCallbacks
from vknode.backend.whole_pods import WholePodRunner
from vknode.containers.runner import ContainerRunner
from vknode.contract.provider import BaseProvider
from vknode.contract.runtime import ContainerRuntime
from vknode.errors import ConfigError
from vknode.kube.cluster import Cluster, is_node_identity
from vknode.kube.kubeconfig import Target, find_target
from vknode.kubelet_api.csr import default_signer
from vknode.kubelet_api.server import ServerOptions, bind
from vknode.kubelet_api.tls import TlsOptions
from vknode.node.controller import NodeTiming
from vknode.node.desired import NodeOptions
from vknode.node.election import ElectionTiming, LeaderLease
from vknode.node.instance import exclusive_instance
from vknode.node.lease import LeaseTiming
from vknode.node.managed import NodeSelector
from vknode.pods.controller import PodOptions
from vknode.pods.taints import TaintRules
from vknode.podspec.label_selector import LabelSelector
from vknode.podspec.names import ClusterDNS
from vknode.services.controller import ServiceOptions
from vknode.services.relay import Dial
from vknode.settings.model import Settings

_RESTART_ALL_FEATURE = "RestartAllContainersOnContainerExits"


@dataclass(frozen=True)
class Plan:
    """A plan is a checked configuration, from which the options of each part are derived."""

    settings: Settings
    target: Target
    provider: ProviderSpec
    own_cluster: bool = False
    """If True, the cluster is that of `vknode dev`, on this host and with no real node."""
    router: Dial | None = None
    """This is how connections get to Services and pods in such a cluster."""
    looks_real: bool = False
    """If True, the nodes go without the labels by which charts avoid virtual ones."""

    @property
    def timing(self) -> NodeTiming:
        settings = self.settings
        interval = settings.lease_renew_interval or settings.lease_duration / 4
        lease = LeaseTiming(settings.lease_duration, interval)
        return NodeTiming(
            lease=lease if settings.enable_node_lease else None,
            ping_interval=settings.ping_interval,
            ping_timeout=settings.ping_timeout,
            ping_failure_threshold=settings.ping_failure_threshold,
            status_interval=settings.status_interval,
        )

    @property
    def node_selector(self) -> NodeSelector | None:
        """Return which Nodes the agent manages, or None if it creates its own."""
        if self.provider.node_names:
            return None
        labels = LabelSelector(self.settings.manage_nodes or "")
        return NodeSelector(labels, self.settings.manage_nodes_annotation)

    @property
    def leader_lease(self) -> LeaderLease | None:
        if not self.settings.leader_elect:
            return None
        namespace = self.settings.leader_elect_namespace or self.target.namespace
        return LeaderLease(namespace, self.settings.node_name)

    @property
    def instance(self) -> str:
        """Return the stored name that agents share if they take over from each other at once."""
        lease = self.leader_lease
        if lease:
            parts = ["election", lease.namespace, lease.name]
        else:
            parts = ["host", gethostname(), str(self.provider.state_dir.resolve())]
        return _digest(parts)

    def claim_instance(self) -> AbstractContextManager[str]:
        """Hold `instance`, or another name if an agent that is alive on this host has that."""
        if self.leader_lease:  # the election keeps its agents apart
            return nullcontext(self.instance)
        return exclusive_instance(self.instance, self.provider.state_dir)

    @property
    def roster(self) -> str | None:
        """Return the stored name of the Lease that lists the nodes of agents like this one."""
        settings = self.settings
        if self.node_selector:
            which = [settings.manage_nodes or "", *(settings.manage_nodes_annotation or ())]
        elif len(self.provider.node_names) > 1:
            which = [settings.node_name, str(settings.fleet_replica)]
        else:
            return None
        return f"vknode-roster-{_digest([self.provider.name, *which])}"

    @property
    def election_timing(self) -> ElectionTiming:
        return ElectionTiming(
            duration=self.settings.leader_elect_lease_duration,
            renew_deadline=self.settings.leader_elect_renew_deadline,
            retry_period=self.settings.leader_elect_retry_period,
        )

    @property
    def tls(self) -> TlsOptions:
        return TlsOptions(
            cert_file=self.settings.tls_cert_file,
            key_file=self.settings.tls_private_key_file,
            client_ca_file=self.settings.client_ca_file,
            rotate=self.settings.rotate_server_certificates,
        )

    def bind(self, cluster: Cluster) -> AbstractContextManager[tuple[list[socket], int]]:
        """Hold the sockets of the kubelet API, and give them with their port."""
        return bind(self._listening_addresses(cluster), self.settings.kubelet_port)

    def service_options(self, cluster: Cluster) -> ServiceOptions:
        return ServiceOptions(
            addresses=cluster.our_addresses,
            listen=partial(bind, self._listening_addresses(cluster), 0),
            api_server=(self.target.host, self.target.port),
            in_cluster=self.target.is_in_cluster,
            cluster_domain=self.settings.cluster_domain,
            router=self.router,
        )

    def server_options(self, cluster: Cluster) -> ServerOptions:
        return ServerOptions(
            tls=self.tls,
            signer=self.settings.certificate_signer or default_signer(cluster.vendor),
            addresses=cluster.our_addresses,
            idle_timeout=self.settings.stream_idle_timeout,
        )

    def node_options(
        self, cluster: Cluster, port: int, capabilities: Capabilities | None = None
    ) -> NodeOptions:
        settings = self.settings
        managing = not self.provider.node_names
        restarts_all = capabilities and capabilities.restarts_all_containers
        return NodeOptions(
            provider=self.provider.name,
            server_version=cluster.version,
            addresses=cluster.our_addresses,
            port=port,
            taints=() if settings.disable_taint else settings.register_with_taints,
            labels=settings.node_labels,
            annotations=settings.node_annotations,
            capacity=settings.capacity,
            os=settings.os,
            provider_id=settings.provider_id,
            adopt=settings.adopt_node or (managing and self.own_cluster),
            shares_port=len(self.provider.node_names) != 1,
            groups=settings.groups_by_node,
            as_written=managing,
            chosen_address_type=settings.node_address_type,
            may_set_role=not is_node_identity(cluster.user),
            looks_real=self.looks_real,
            declared_features=[_RESTART_ALL_FEATURE] if restarts_all else [],
            given_addresses=self._given_addresses,
            deleted_on_exit=settings.delete_node_on_exit,
        )

    @property
    def _given_addresses(self) -> Literal["replaced", "first", "last"]:
        if self.provider.node_names or not self.provider.cls.simulates:
            return "replaced"
        return "first" if self.router else "last"

    def pod_options(self, node: NodeOptions) -> PodOptions:
        return PodOptions(
            workers=self.settings.pod_sync_workers,
            resync_period=self.settings.full_resync_period,
            host_addresses=node.addresses,
            taints=TaintRules(
                own_keys=frozenset(taint.key for taint in node.taints),
                beside_real_nodes=not self.own_cluster,
            ),
            cluster_dns=ClusterDNS(self.settings.cluster_dns, self.settings.cluster_domain),
            api_server=self.settings.pod_api_server,
            roster=self.roster,
        )

    def current_target(self) -> Target:
        """Read our context from the kubeconfig again, even if current-context has changed."""
        return find_target(self.settings.kubeconfig, self.target.context)

    def _listening_addresses(self, cluster: Cluster) -> list[str]:
        return [str(host) for host in self.settings.kubelet_address or cluster.our_addresses]


def make_runner(client: ProviderClient, callbacks: RunnerCallbacks) -> PodRunner:
    """Choose the runner for a provider. Nothing above the runner asks which kind it is."""
    if isinstance(client.provider, ContainerRuntime):
        return ContainerRunner(client.provider, client, callbacks)
    return WholePodRunner(client)


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:16]


def make_plan(provider: type[BaseProvider] | None, settings: Settings) -> Plan:
    """Check the settings and find the provider and the cluster, or raise ConfigError."""
    target = find_target(settings.kubeconfig, settings.context)
    if not (provider or settings.provider or target.on_loopback):
        raise ConfigError(
            f"--provider: required, since {target.server} (context {target.context!r}) is not on"
            " this machine. Say --provider mock if you want a simulated node there"
        )
    plan = Plan(settings, target, provider_spec(provider, settings))
    plan.tls.check()
    return plan
