"""What a container's `securityContext` asks for: a user, groups and Linux capabilities.

`shim_config.py` puts the answers in the shim's config, and `shim/command.py` applies them.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

# A capability's number is its position here.
_CAPABILITY_NAMES = (
    *("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"),
    *("SETPCAP", "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW"),
    *("IPC_LOCK", "IPC_OWNER", "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT"),
    *("SYS_ADMIN", "SYS_BOOT", "SYS_NICE", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD"),
    *("LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP", "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG"),
    *("WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF", "CHECKPOINT_RESTORE"),
)


def security_context(manifest: Mapping[str, Any], spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return a pod's security context, overridden by that of the container with this spec."""
    of_pod = manifest["spec"].get("securityContext", {})
    of_container = spec.get("securityContext", {})
    return {**of_pod, **of_container}


@dataclass(frozen=True)
class Identity:
    """This is a user with its groups, other than the agent's own. Only root can assume one."""

    uid: int
    gid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, manifest: Mapping[str, Any], spec: Mapping[str, Any]) -> "Identity | None":
        """Return the identity that a container asks for, or None if the agent's own will do."""
        security = security_context(manifest, spec)
        uid = security.get("runAsUser", os.geteuid())
        is_own_user = uid == os.geteuid()
        default_gid = os.getegid() if is_own_user else uid
        gid = security.get("runAsGroup", default_gid)

        groups = {*security.get("supplementalGroups", ()), gid}
        if "fsGroup" in security:
            groups.add(security["fsGroup"])

        if is_own_user and gid == os.getegid() and _agent_has_groups(groups, security):
            return None
        return cls(uid, gid, frozenset(groups))


def _agent_has_groups(groups: set[int], security: Mapping[str, Any]) -> bool:
    """Say whether the agent's own groups satisfy a container that asks for these."""
    own = {*os.getgroups(), os.getegid()}
    is_root = os.geteuid() == 0
    if "fsGroup" in security and not is_root:  # then volumes are readable whatever the fsGroup
        own.add(security["fsGroup"])
    if security.get("supplementalGroupsPolicy") == "Strict":
        return groups == own
    return groups <= own


def kept_capabilities(security: Mapping[str, Any], *, sandboxed: bool) -> list[int] | None:
    """Return the numbers of a container's capabilities, or None if it keeps what the agent has.

    In a sandbox it has only those that it adds. A capability's own name counts for more than `ALL`.
    """
    asked = security.get("capabilities", {})
    added = _normalised(asked.get("add", ()))
    dropped = _normalised(asked.get("drop", ()))
    if security.get("privileged"):
        return None
    if not sandboxed and not dropped:
        return None

    starts_with_all = "ALL" in added or not sandboxed
    if starts_with_all and "ALL" not in dropped:
        kept = set(_CAPABILITY_NAMES) - dropped
    else:
        kept = added - dropped
    return [number for number, name in enumerate(_CAPABILITY_NAMES) if name in kept]


def _normalised(capabilities: Iterable[str]) -> set[str]:
    return {name.upper().removeprefix("CAP_") for name in capabilities}
