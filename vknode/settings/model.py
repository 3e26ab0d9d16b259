"""Every setting, with its default and its description. Flags and their help are made from this."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from vknode.errors import ConfigError
from vknode.settings import types
from vknode.settings.files import config_error
from vknode.settings.sources import ConfigFile, Environment, flag
from vknode.settings.types import Interval, Switch, UserPath

_BELOW = {
    "lease_renew_interval": ("lease_duration", 1),
    "leader_elect_renew_deadline": ("leader_elect_lease_duration", 1),
    "leader_elect_retry_period": ("leader_elect_renew_deadline", 1.2),
}
_ONLY_FOR_OWN_NODES = (
    *("nodes", "node_groups", "node_labels", "register_with_taints", "provider_id"),
    *("adopt_node", "delete_node_on_exit"),
)


def _spelled(location: tuple[int | str, ...]) -> str:
    name = flag(str(location[0]))
    return ".".join([name[2:], *map(str, location[1:])]) if name == "--node-groups" else name


def setting(default: Any, description: str) -> Any:
    return Field(default=default, description=description)


class Settings(BaseSettings):
    """The agent's configuration. Arguments beat `VKNODE_*` variables, which beat the file.

    Each flag `--some-name` is the keyword `some_name`, and takes the flag's text or the natural
    Python value. Raises ConfigError, with one line per problem.
    """

    model_config = SettingsConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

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
    manage_nodes: types.Selector | None = setting(
        None, "Create no Nodes, and act as the kubelet of those that match this label selector."
    )
    manage_nodes_annotation: types.Annotation | None = setting(
        None, "Like --manage-nodes, but by annotation. With both flags, a Node must match both."
    )
    node_ip: types.NodeIPs = setting(
        (), "The Node's addresses, one per family. Unset: the one that reaches the API server."
    )
    node_labels: types.Labels = setting({}, "Labels of the Node, as a=1,b=2.")
    node_annotations: types.Annotations = setting({}, "Annotations of the Node, as a=1,b=2.")
    provider_id: str | None = setting(None, "The Node's spec.providerID. Unset: the provider's.")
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
    adopt_node: Switch = setting(False, "Take over a Node that this provider did not create.")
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
    startup_timeout: Interval | None = setting(
        None, "Exit 1 if the agent is not ready within this time. Unset: keep waiting."
    )
    pod_sync_workers: PositiveInt = setting(
        64, "How many pods are worked on at once. Waiting for the provider does not count."
    )
    full_resync_period: Interval = setting(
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
        False, "Request and renew a serving certificate. Each request needs approval."
    )
    client_ca_file: UserPath | None = setting(
        None, "The CA that signs clients' certificates. Unset: the cluster's."
    )
    stream_idle_timeout: Interval = setting(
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
    log_level: Annotated[Literal["debug", "info", "warning", "error"], types.Word] = setting(
        "info", "The lowest level to log: debug, info, warning or error."
    )
    log_format: Annotated[Literal["auto", "console", "json"], types.Word] = setting(
        "auto", "console, json, or auto: console on a terminal and JSON elsewhere."
    )

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise config_error(error, type(self), _spelled) from None
        if problems := "\n".join(self._conflicts()):
            raise ConfigError(problems)

    def _conflicts(self) -> Iterator[str]:
        """Between the ways of saying which nodes the agent has."""
        given = {name for name in self.model_fields_set if getattr(self, name)}
        for name in given & {"nodes", "provider_id"} if self.node_groups else ():
            yield f"{flag(name)}: cannot go with node-groups"
        if managing := min(given & {"manage_nodes", "manage_nodes_annotation"}, default=None):
            for name in filter(given.__contains__, _ONLY_FOR_OWN_NODES):
                yield f"{flag(name)}: cannot go with {flag(managing)}, whose Nodes others create"
            if not self.enable_node_lease:
                yield f"{flag(managing)}: needs --enable-node-lease, to tell which Nodes are free"

    @field_validator(*_BELOW)
    @classmethod
    def _below_its_bound(cls, value: float | None, info: ValidationInfo) -> float | None:
        name, margin = _BELOW[str(info.field_name)]
        if value and (bound := info.data.get(name)) and value * margin >= bound:
            slack = f" divided by {margin}" if margin > 1 else ""
            raise ValueError(f"must be below {flag(name)} ({bound:g}s){slack}")
        return value

    @field_validator("nodes")
    @classmethod
    def _leave_room_in_the_name(cls, nodes: int | None, info: ValidationInfo) -> int | None:
        if nodes and len(f"{info.data.get('node_name')}-{nodes - 1}") > 63:
            raise ValueError("needs a shorter --node-name: a hostname label has 63 characters")
        return nodes

    @field_validator("provider_id")
    @classmethod
    def _names_one_node(cls, provider_id: str | None, info: ValidationInfo) -> str | None:
        if provider_id and (info.data.get("nodes") or 1) > 1:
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
        if bool(key) != bool(info.data.get("tls_cert_file")):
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
        return init_settings, Environment(settings_cls), ConfigFile(settings_cls)
