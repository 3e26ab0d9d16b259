"""The sysctls that a pod may set: those that affect neither the host nor any other pod."""

import re
from collections.abc import Mapping
from typing import Any

SAFE_SYSCTLS = frozenset(
    {
        "kernel.shm_rmid_forced",
        "net.ipv4.ip_local_port_range",
        "net.ipv4.ip_local_reserved_ports",
        "net.ipv4.ip_unprivileged_port_start",
        "net.ipv4.ping_group_range",
        "net.ipv4.tcp_fin_timeout",
        "net.ipv4.tcp_keepalive_intvl",
        "net.ipv4.tcp_keepalive_probes",
        "net.ipv4.tcp_keepalive_time",
        "net.ipv4.tcp_rmem",
        "net.ipv4.tcp_syncookies",
        "net.ipv4.tcp_wmem",
    }
)
"""The default allowlist of a kubelet 1.34."""

_SWAP_SEPARATORS = str.maketrans("./", "/.")


def sysctls_of(manifest: Mapping[str, Any]) -> dict[str, str]:
    """A pod's sysctls by their dotted names. The API also accepts names with slashes."""
    sysctls = manifest["spec"].get("securityContext", {}).get("sysctls", ())
    return {_dotted(sysctl["name"]): sysctl["value"] for sysctl in sysctls}


def forbidden_sysctl(manifest: Mapping[str, Any]) -> str | None:
    """The message with which a kubelet would fail this pod as `SysctlForbidden`, if it would."""
    for name in sysctls_of(manifest):
        if name not in SAFE_SYSCTLS:
            return f'forbidden sysctl: "{name}" not allowlisted'
        field, namespace = ("hostNetwork", "Net") if name.startswith("net.") else ("hostIPC", "IPC")
        if manifest["spec"].get(field):
            return f'forbidden sysctl: "{name}" not allowed with host {namespace} enabled'
    return None


def _dotted(name: str) -> str:
    return name.translate(_SWAP_SEPARATORS) if re.match(r"[^.]*/", name) else name
