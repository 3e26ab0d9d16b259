"""The sysctls that a pod may set: those that affect neither the host nor any other pod.

A pod that asks for any other sysctl fails, as it does on a kubelet.
"""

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
        "net.ipv4.tcp_notsent_lowat",
        "net.ipv4.tcp_rmem",
        "net.ipv4.tcp_slow_start_after_idle",
        "net.ipv4.tcp_syncookies",
        "net.ipv4.tcp_wmem",
    }
)
"""This is the default allowlist of a kubelet 1.37."""

_FIRST_SEPARATOR_IS_A_SLASH = re.compile(r"[^.]*/")
_SWAP_SEPARATORS = str.maketrans("./", "/.")


def sysctls_of(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Return the values of a pod's sysctls, by their dotted names."""
    security_context = manifest["spec"].get("securityContext", {})
    sysctls = security_context.get("sysctls", ())
    return {_dotted(sysctl["name"]): sysctl["value"] for sysctl in sysctls}


def forbidden_sysctl(manifest: Mapping[str, Any]) -> str | None:
    """Return the message with which a kubelet would fail a pod as `SysctlForbidden`, or None."""
    spec = manifest["spec"]
    for name in sysctls_of(manifest):
        if name not in SAFE_SYSCTLS:
            return f'forbidden sysctl: "{name}" not allowlisted'
        # Even a safe sysctl would change the host, if the pod shares the namespace that it is in.
        if name.startswith("net."):
            namespace = "Net"
            shared = spec.get("hostNetwork")
        else:
            namespace = "IPC"
            shared = spec.get("hostIPC")
        if shared:
            return f'forbidden sysctl: "{name}" not allowed with host {namespace} enabled'
    return None


def _dotted(name: str) -> str:
    """Return the dotted spelling of a sysctl's name, which the API also accepts with slashes."""
    if _FIRST_SEPARATOR_IS_A_SLASH.match(name):
        return name.translate(_SWAP_SEPARATORS)
    return name
