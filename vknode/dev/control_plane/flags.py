"""The flags of the control plane's components: our own, and the user's from `--component-arg`.

Ours are a dict, in which `secure_port` stands for `--secure-port`. The user's are texts such as
`--v=2`. `command_line` joins the two. The keys and certificates are those of `certificates.py`.
"""

import json
from collections.abc import Mapping, Sequence
from ipaddress import ip_network
from pathlib import Path

from vknode.dev.control_plane.certificates import CONTROL_PLANE_USER, write_private
from vknode.dev.control_plane.ports import LOOPBACK, https_url
from vknode.errors import ConfigError

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "users": ["system:apiserver", CONTROL_PLANE_USER]},
        {"level": "Metadata"},
    ],
}
"""The audit log has a line for each request, except for those of the control plane itself."""

_SERVICE_RANGE = "10.96.0.0/16"
_MERGED_KEYS = ("feature_gates", "runtime_config")  # a component adds up the repeats of these
_POLICY_VERSION_BY_MINOR = {32: "v1alpha1", 33: "v1alpha1", 34: "v1beta1", 35: "v1beta1"}


def of_etcd(directory: Path, client_port: int, peer_port: int) -> dict[str, object]:
    """Return our flags for etcd, as a cluster of one member."""
    client_url = https_url(client_port)
    peer_url = https_url(peer_port)
    # etcd asks for a certificate too, or any user of this machine would own the cluster.
    client_tls = {
        "cert_file": directory / "etcd.crt",
        "key_file": directory / "etcd.key",
        "trusted_ca_file": directory / "etcd.crt",
        "client_cert_auth": "true",
    }
    peer_tls = {f"peer_{name}": value for name, value in client_tls.items()}
    return {
        "data_dir": directory / "etcd",
        "listen_client_urls": client_url,
        "advertise_client_urls": client_url,
        "listen_peer_urls": peer_url,
        "initial_advertise_peer_urls": peer_url,
        "initial_cluster": f"default={peer_url}",
        # Even a single member waits for up to the timeout, by default 1,000 ms, before it leads.
        "heartbeat_interval": 20,
        "election_timeout": 100,
        **client_tls,
        **peer_tls,
    }


def of_api_server(
    directory: Path, port: int, etcd_port: int, audit_policy: Path
) -> dict[str, object]:
    """Return our flags for the API server."""
    return {
        # Where it stores objects
        "etcd_servers": https_url(etcd_port),
        "etcd_cafile": directory / "etcd.crt",
        "etcd_certfile": directory / "etcd.crt",
        "etcd_keyfile": directory / "etcd.key",
        # Where it listens. The Service `kubernetes` cannot have a loopback address as its endpoint.
        "bind_address": LOOPBACK,
        "advertise_address": LOOPBACK,
        "secure_port": port,
        "endpoint_reconciler_type": "none",
        # What it allows, which is as in a real cluster
        "authorization_mode": "Node,RBAC",
        "enable_admission_plugins": "NodeRestriction",
        "allow_privileged": "true",
        "service_cluster_ip_range": _SERVICE_RANGE,
        # How it and its clients know each other
        "service_account_issuer": "https://kubernetes.default.svc",
        "service_account_key_file": directory / "tokens.key",
        "service_account_signing_key_file": directory / "tokens.key",
        "client_ca_file": directory / "ca.crt",
        "tls_cert_file": directory / "server.crt",
        "tls_private_key_file": directory / "server.key",
        # How it calls kubelets
        "kubelet_client_certificate": directory / "client.crt",
        "kubelet_client_key": directory / "client.key",
        "kubelet_preferred_address_types": "InternalIP",
        # How it calls aggregated APIs, such as that of `dev/metrics_api.py`
        "requestheader_client_ca_file": directory / "front-proxy.crt",
        "requestheader_username_headers": "X-Remote-User",
        "requestheader_group_headers": "X-Remote-Group",
        "requestheader_extra_headers_prefix": "X-Remote-Extra-",
        "proxy_client_cert_file": directory / "front-proxy.crt",
        "proxy_client_key_file": directory / "front-proxy.key",
        # What it records
        "audit_policy_file": audit_policy,
        "audit_log_path": directory / "audit.log",
        "audit_log_maxsize": 500,  # megabytes
        "audit_log_maxbackup": 1,
    }


def egress_config(socket: Path) -> dict[str, object]:
    """Return the configuration by which the API server dials the cluster through a Unix socket."""
    connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(socket)}}}
    return {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }


def for_mutating_policies(minor: int | None) -> dict[str, object]:
    """Return the API server's flags for MutatingAdmissionPolicy, if this version needs any."""
    version = _POLICY_VERSION_BY_MINOR.get(minor or 0)
    if not version:
        return {}
    return {
        "feature_gates": "MutatingAdmissionPolicy=true",
        "runtime_config": f"admissionregistration.k8s.io/{version}=true",
    }


def api_service_address(user_flags: Sequence[str]) -> str:
    """Return the address of the Service `kubernetes`, given the user's flags for the API server."""
    service_range = _SERVICE_RANGE
    for flag in user_flags:
        if _key_of(flag) == "service_cluster_ip_range":
            _, _, ranges = flag.partition("=")
            service_range, _, _ = ranges.partition(",")
    try:
        return str(ip_network(service_range, strict=False)[1])
    except (ValueError, IndexError) as error:
        raise ConfigError(f"--component-arg --service-cluster-ip-range: {error}") from error


def of_scheduler(kubeconfig: Path) -> dict[str, object]:
    """Return our flags for the scheduler."""
    return _of_any_controller(kubeconfig)


def of_controller_manager(directory: Path, kubeconfig: Path) -> dict[str, object]:
    """Return our flags for the controller manager."""
    return {
        **_of_any_controller(kubeconfig),
        "root_ca_file": directory / "ca.crt",
        "service_account_private_key_file": directory / "tokens.key",
        "cluster_signing_cert_file": directory / "ca.crt",
        "cluster_signing_key_file": directory / "ca.key",
        "flex_volume_plugin_dir": directory / "plugins",  # by default it makes one under /usr
    }


def _of_any_controller(kubeconfig: Path) -> dict[str, object]:
    return {
        "kubeconfig": kubeconfig,
        "leader_elect": "false",
        "secure_port": 0,  # no port at all, so that several control planes can run at once
        # The default limits on requests would set the pace of a large simulation.
        "kube_api_qps": 1000,
        "kube_api_burst": 2000,
    }


def command_line(own_flags: Mapping[str, object], user_flags: Sequence[str]) -> list[str]:
    """Return a component's arguments. A flag of the user's replaces ours of the same name."""
    replaced = {_key_of(flag) for flag in user_flags}
    arguments = []
    for key, value in own_flags.items():
        if key not in replaced or key in _MERGED_KEYS:
            arguments.append(f"--{key.replace('_', '-')}={value}")
    return [*arguments, *user_flags]


def _key_of(flag: str) -> str:
    """Return the key that a flag would have among ours: `secure_port` for `--secure-port=1`."""
    name, _, _ = flag.partition("=")
    return name.lstrip("-").replace("-", "_")


def with_scheduler_kubeconfig(
    user_flags: Sequence[str], kubeconfig: str, directory: Path
) -> list[str]:
    """Return the user's flags for the scheduler, with any `--config` naming a copy of that file.

    A scheduler that has a `--config` looks for its kubeconfig only there, so the copy has ours
    added. Raises ConfigError if the user's file cannot be used.
    """
    result = []
    for flag in user_flags:
        name, _, path = flag.partition("=")
        if name == "--config":
            copy = directory / "kube-scheduler.json"
            config = _scheduler_config(flag, Path(path), kubeconfig)
            write_private(copy, json.dumps(config).encode())
            result.append(f"--config={copy}")
        else:
            result.append(flag)
    return result


def _scheduler_config(flag: str, path: Path, kubeconfig: str) -> dict[str, object]:
    """Read the user's configuration of the scheduler, and add a kubeconfig unless it has one."""
    import yaml  # not at the top, since every run of pytest imports this module

    from vknode.system.yaml_loader import BoundedLoader

    try:
        config = dict(yaml.load(path.expanduser().read_bytes(), BoundedLoader))
        connection = config.get("clientConnection") or {}
        config["clientConnection"] = {"kubeconfig": kubeconfig, **connection}
    except (OSError, TypeError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"--component-arg kube-scheduler={flag}: {error}") from error
    return config
