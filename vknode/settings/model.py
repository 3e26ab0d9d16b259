"""Every setting, with its default and its description. Flags and their help are made from this.

A setting is checked in up to three places. Its type, from `types.py`, checks the value alone. A
field validator compares it with settings that are declared above it, since those are all that
pydantic has converted by then, so the order of the fields matters. Last, `_conflicts` looks at the
finished whole. `plan.py` then turns the settings into what each part of the agent needs.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from vknode.errors import ConfigError
from vknode.podspec.values import MAX_DNS_LABEL_LENGTH
from vknode.settings import types
from vknode.settings.files import Location, config_error
from vknode.settings.sources import ConfigFile, Environment, flag
from vknode.settings.types import Interval, Switch, UserPath

# Each of these durations, multiplied by a margin, must stay below another.
_UPPER_BOUNDS = {
    "lease_renew_interval": ("lease_duration", 1),
    "leader_elect_renew_deadline": ("leader_elect_lease_duration", 1),
    # The margin is the jitter factor that client-go's leader election allows for.
    "leader_elect_retry_period": ("leader_elect_renew_deadline", 1.2),
}
_NOT_WITH_NODE_GROUPS = ("nodes", "provider_id")
_ONLY_FOR_OWN_NODES = (
    "nodes",
    "node_groups",
    "node_labels",
    "register_with_taints",
    "provider_id",
    "delete_node_on_exit",
)


def setting(default: Any, description: str) -> Any:
    """Declare a setting. Its description is also the help of its flag."""
    return Field(default=default, description=description)


def _name_for_user(location: Location) -> str:
    """Name a setting by its flag. Node groups have none, and are named by a path in the file."""
    name = flag(str(location[0]))
    if name != "--node-groups":
        return name
    path = ["node-groups", *map(str, location[1:])]
    return ".".join(path)


class Settings(BaseSettings):
    """This is the agent's configuration. Arguments beat `VKNODE_*` variables, which beat the file.

    Each flag `--some-name` is the keyword `some_name`, and takes the flag's text or the natural
    Python value. Raises ConfigError, with one line per problem.
    """

    model_config = SettingsConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)
    _under_dev: ClassVar[bool] = False

    config: UserPath | None = setting(None, "A YAML file with any of these settings as keys.")
    kubeconfig: UserPath | None = setting(
        None, "The kubeconfig file. Unset: as kubectl finds it, else the pod's service account."
    )
    context: str | None = setting(None, "The kubeconfig context. Unset: the current one.")

    node_name: types.ObjectName = setting("vknode", "The name of the Node.")
    nodes: Annotated[int, Field(gt=0, le=types.MOST_NODES)] | None = setting(
        None, "Manage this many nodes, named NAME-0, NAME-1 and so on. Unset: one, NAME."
    )
    node_groups: types.NodeGroups = setting(
        (), "Groups of nodes that differ, in place of --nodes. Only in the --config file."
    )
    fleet_replica: NonNegativeInt = setting(
        0, "This agent's number among those that share node groups. Above 0, GROUP is GROUP-rN."
    )
    manage_nodes: types.Selector | None = setting(
        None, "Create no Nodes, and act as the kubelet of those that match this label selector."
    )
    manage_nodes_annotation: types.Annotation | None = setting(
        None, "Like --manage-nodes, but by annotation. With both flags, a Node must match both."
    )
    node_ip: types.NodeIPs = setting(
        (), "The Node's addresses, one per family. Unset: the one that reaches the API server."
    )
    node_address_type: Annotated[Literal["internal", "external"] | None, types.Word] = setting(
        None, "Publish them as internal or external IPs. Unset: external beside kindnet."
    )
    node_labels: types.Labels = setting({}, "Labels of the Node, as a=1,b=2.")
    node_annotations: types.Annotations = setting({}, "Annotations of the Node, as a=1,b=2.")
    provider_id: str | None = setting(
        None, "The Node's spec.providerID. Unset: the provider's, or else vknode://NAME."
    )
    os: Annotated[Literal["linux", "windows"] | None, types.Word] = setting(
        None, "The Node's operating system, linux or windows. Unset: the provider's."
    )
    capacity: types.Capacity = setting(
        {}, "Resources, as cpu=8,memory=32Gi,nvidia.com/gpu=2. Each overrides the provider's."
    )
    register_with_taints: types.Taints = setting(
        (types.DEFAULT_TAINT,),
        "Taints of a new Node, as k=v:Effect. Unset: virtual-kubelet.io/provider=NAME:NoSchedule.",
    )
    disable_taint: Switch = setting(False, "Register the Node with no taint at all.")
    adopt_node: Switch = setting(False, "Take over a Node that a kubelet or another provider has.")
    delete_node_on_exit: Switch = setting(
        False, "Delete the Node when the agent is stopped. Its pods are lost."
    )

    provider: str | None = setting(
        None, "The back end, as a name or module:Class. Unset: mock, if the server is on loopback."
    )
    provider_config: dict[str, Any] | UserPath | None = setting(
        None, "The provider's own settings: a YAML or JSON file."
    )
    state_dir: UserPath | None = setting(
        None, "Where the provider keeps state. Unset: $XDG_STATE_HOME/vknode/NODE."
    )

    cluster_dns: types.ServerIPs = setting(
        (), "The addresses of the cluster's DNS servers, for pods. Unset: the host's resolver."
    )
    cluster_domain: types.ObjectName = setting(
        "cluster.local", "The cluster's DNS domain, for pods' search lists and full names."
    )
    pod_api_server: types.Server | None = setting(
        None, "The API server's URL for pods that cannot reach its Service. Unset: the Service."
    )

    enable_node_lease: Switch = setting(
        True, "Send heartbeats as Lease renewals. If false, as status writes at each ping."
    )
    lease_duration: Interval = setting("40s", "How long the node's Lease is valid.")
    lease_renew_interval: Interval | None = setting(
        None, "The time between renewals. Unset: a quarter of the lease duration."
    )
    ping_interval: Interval = setting("10s", "The time between pings of the provider.")
    ping_timeout: Interval = setting("5s", "How long a ping may take.")
    ping_failure_threshold: PositiveInt = setting(
        3, "How many pings in a row must fail before the Node is NotReady."
    )
    status_interval: Interval = setting("5m", "The time between writes of an unchanged status.")
    startup_timeout: Annotated[Interval | None, types.ZeroIsUnset] = setting(
        None, "Exit 1 if the agent is not ready within this time. Unset: keep waiting."
    )
    pod_sync_workers: PositiveInt = setting(
        64, "How many pods are worked on at once. Waiting for the provider does not count."
    )
    drain_timeout: Interval = setting(
        "20s", "How long a stopping agent may take to finish the starts that it has begun."
    )
    full_resync_period: Annotated[Interval, types.ZeroIsUnset] = setting(
        "1m", "The time between sweeps for orphans and for changed ConfigMaps and Secrets."
    )

    kubelet_port: Annotated[int, Field(ge=0, lt=65536)] = setting(
        10250, "The port for kubectl logs, exec and top. 0 picks a free one."
    )
    kubelet_address: types.ListenIPs = setting(
        (), "The addresses on which --kubelet-port listens. Unset: the Node's."
    )
    tls_cert_file: UserPath | None = setting(
        None, "The serving certificate, reloaded when it changes. Unset: a self-signed one."
    )
    tls_private_key_file: UserPath | None = setting(None, "The key of --tls-cert-file.")
    rotate_server_certificates: Switch = setting(
        False, "Request and renew a serving certificate, and approve it if RBAC allows."
    )
    certificate_signer: str | None = setting(
        None, "The signer of that certificate. Unset: kubernetes.io/kubelet-serving, or EKS's own."
    )
    client_ca_file: UserPath | None = setting(
        None, "The CA that signs clients' certificates. Unset: the cluster's."
    )
    stream_idle_timeout: Annotated[Interval, types.ZeroIsUnset] = setting(
        "4h", "How long an exec, attach or port-forward may be idle."
    )

    leader_elect: Switch = setting(False, "Stand by until elected, so that replicas can fail over.")
    leader_elect_namespace: types.ObjectName | None = setting(
        None, "Where the leader's Lease is. Unset: the pod's namespace, or the context's."
    )
    leader_elect_lease_duration: Interval = setting(
        "15s", "How long standbys wait after the leader's last renewal."
    )
    leader_elect_renew_deadline: Interval = setting(
        "10s", "How long a leader keeps working if it cannot renew."
    )
    leader_elect_retry_period: Interval = setting("2s", "The time between a leader's renewals.")

    metrics_addr: types.ListenAddress = setting(
        "127.0.0.1:10255", "Where to serve /healthz, /readyz and /metrics, or off."
    )
    log_level: types.LogLevel = setting(
        "info", "The lowest level to log: debug, info, warning or error."
    )
    log_format: Annotated[Literal["auto", "console", "json"], types.Word] = setting(
        "auto", "console, json, or auto: console on a terminal and JSON elsewhere."
    )

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise config_error(error, type(self), _name_for_user) from None
        conflicts = list(self._conflicts())
        if conflicts:
            raise ConfigError("\n".join(conflicts))

    @property
    def groups_by_node(self) -> dict[str, types.NodeGroup]:
        """Return the nodes that `node_groups` gives this agent, in order, each with its group."""
        replica = f"-r{self.fleet_replica}" if self.fleet_replica else ""
        return {
            f"{group.name}{replica}-{number}": group
            for group in self.node_groups
            for number in range(group.count)
        }

    @property
    def _own_node_flags(self) -> list[str]:
        """Return the flags that are given and that only concern Nodes which the agent creates."""
        given = {name for name in self.model_fields_set if getattr(self, name)}
        return [flag(name) for name in _ONLY_FOR_OWN_NODES if name in given]

    def _conflicts(self) -> Iterator[str]:
        """Yield a line for each conflict between the ways of saying which nodes the agent has."""
        given = {name for name in self.model_fields_set if getattr(self, name)}
        if self.node_groups:
            yield from self._conflicts_with_node_groups(given)
        if "manage_nodes" in given:
            yield from self._conflicts_with_managing("--manage-nodes")
        elif "manage_nodes_annotation" in given:
            yield from self._conflicts_with_managing("--manage-nodes-annotation")

    def _conflicts_with_node_groups(self, given: set[str]) -> Iterator[str]:
        for name in _NOT_WITH_NODE_GROUPS:
            if name in given:
                yield f"{flag(name)}: cannot go with node-groups"
        if any(len(name) > MAX_DNS_LABEL_LENGTH for name in self.groups_by_node):
            yield "--fleet-replica: needs shorter node groups: a hostname label has 63 characters"

    def _conflicts_with_managing(self, managing_flag: str) -> Iterator[str]:
        for own_flag in self._own_node_flags:
            yield f"{own_flag}: cannot go with {managing_flag}, whose Nodes others create"
        if not self.enable_node_lease:
            yield f"{managing_flag}: needs --enable-node-lease, to tell which Nodes are free"

    @field_validator(*_UPPER_BOUNDS)
    @classmethod
    def _below_its_bound(cls, value: float | None, info: ValidationInfo) -> float | None:
        bound_name, margin = _UPPER_BOUNDS[str(info.field_name)]
        bound = info.data.get(bound_name)  # which is missing if it has a problem of its own
        if value and bound and value * margin >= bound:
            slack = f" divided by {margin}" if margin > 1 else ""
            raise ValueError(f"must be below {flag(bound_name)} ({bound:g}s){slack}")
        return value

    @field_validator("nodes")
    @classmethod
    def _leave_room_in_the_name(cls, nodes: int | None, info: ValidationInfo) -> int | None:
        if not nodes:
            return nodes
        longest_name = f"{info.data.get('node_name')}-{nodes - 1}"
        if len(longest_name) > MAX_DNS_LABEL_LENGTH:
            raise ValueError("needs a shorter --node-name: a hostname label has 63 characters")
        return nodes

    @field_validator("provider_id")
    @classmethod
    def _names_one_node(cls, provider_id: str | None, info: ValidationInfo) -> str | None:
        node_count = info.data.get("nodes") or 1
        if provider_id and node_count > 1:
            raise ValueError("names one machine, so it cannot go with --nodes")
        return provider_id

    @field_validator("leader_elect")
    @classmethod
    def _keeps_the_node(cls, elect: bool, info: ValidationInfo) -> bool:
        if elect and info.data.get("delete_node_on_exit"):
            raise ValueError("cannot go with --delete-node-on-exit, as a standby needs the Node")
        return elect

    @field_validator("tls_private_key_file")
    @classmethod
    def _goes_with_its_certificate(cls, key: Path | None, info: ValidationInfo) -> Path | None:
        certificate = info.data.get("tls_cert_file")
        if bool(key) != bool(certificate):
            raise ValueError("must be given together with --tls-cert-file")
        return key

    @field_validator("rotate_server_certificates")
    @classmethod
    def _excludes_a_certificate_file(cls, rotate: bool, info: ValidationInfo) -> bool:
        if rotate and info.data.get("tls_cert_file"):
            raise ValueError("cannot go with --tls-cert-file")
        return rotate

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Give pydantic the sources of settings, the strongest first."""
        return init_settings, Environment(settings_cls), ConfigFile(settings_cls)
