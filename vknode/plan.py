"""From settings to what each part of the agent needs. All checking ends here, before a request."""

import hashlib
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from socket import gethostname, socket

from vknode.contract.pod import ClusterDNS
from vknode.contract.provider import BaseProvider
from vknode.errors import ConfigError
from vknode.kube.cluster import Cluster
from vknode.kube.kubeconfig import Target, find_target
from vknode.kubelet_api.server import ServerOptions, bind
from vknode.kubelet_api.tls import TlsOptions
from vknode.label_selector import LabelSelector
from vknode.node.controller import NodeTiming
from vknode.node.desired import NodeOptions
from vknode.node.election import ElectionTiming, LeaderLease
from vknode.node.lease import LeaseTiming
from vknode.node.managed import NodeSelector
from vknode.pods.controller import PodOptions
from vknode.provider_client import ProviderSpec
from vknode.providers.loading import provider_spec
from vknode.settings.model import Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings
    target: Target
    provider: ProviderSpec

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
        """Set if the agent manages Nodes that others create."""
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
        """The same for agents that take over from each other with no wait. It is stored."""
        if lease := self.leader_lease:
            parts = ["election", lease.namespace, lease.name]
        else:
            parts = ["host", gethostname(), str(self.provider.state_dir.resolve())]
        return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:16]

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
        hosts = self.settings.kubelet_address or cluster.our_addresses
        return bind([str(host) for host in hosts], self.settings.kubelet_port)

    def server_options(self, cluster: Cluster) -> ServerOptions:
        idle_timeout = self.settings.stream_idle_timeout
        return ServerOptions(
            tls=self.tls, addresses=cluster.our_addresses, idle_timeout=idle_timeout
        )

    def node_options(self, cluster: Cluster, port: int) -> NodeOptions:
        settings = self.settings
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
            adopt=settings.adopt_node,
            shares_port=len(self.provider.node_names) != 1,
            groups={name: group for group in settings.node_groups for name in group.node_names},
            as_written=not self.provider.node_names,
        )

    def pod_options(self, node: NodeOptions) -> PodOptions:
        return PodOptions(
            workers=self.settings.pod_sync_workers,
            resync_period=self.settings.full_resync_period,
            host_addresses=node.addresses,
            taint_keys=frozenset(taint.key for taint in node.taints),
            cluster_dns=ClusterDNS(self.settings.cluster_dns, self.settings.cluster_domain),
            api_server=self.settings.pod_api_server,
        )

    def current_target(self) -> Target:
        """Read our context from the kubeconfig again, even if current-context has changed."""
        return find_target(self.settings.kubeconfig, self.target.context)


def make_plan(provider: type[BaseProvider] | None, settings: Settings) -> Plan:
    """Raises ConfigError."""
    target = find_target(settings.kubeconfig, settings.context)
    if not (provider or settings.provider or target.on_loopback):
        raise ConfigError(
            f"--provider: required, since {target.server} (context {target.context!r}) is not on"
            " this machine. Say --provider mock if you want a simulated node there"
        )
    plan = Plan(settings, target, provider_spec(provider, settings))
    plan.tls.check()
    return plan
