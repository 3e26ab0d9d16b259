"""How a container is confined: from its security context to the engine's options.

`admission.py` has refused what cannot be carried out here, and `accounts.py` deals with the user.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vknode.contract.state import RetryLater
from vknode.providers.docker.config import DockerConfig

# Kubernetes hides these, which is more than older engines do.
_MASKED_PATHS = (
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
)


def security_context(manifest: Mapping[str, Any], container: Mapping[str, Any]) -> dict[str, Any]:
    """Return a container's security context, with the pod's fields where it has none itself."""
    of_pod = manifest["spec"].get("securityContext", {})
    return {**of_pod, **container.get("securityContext", {})}


def confinement(
    security: Mapping[str, Any], config: DockerConfig, *, podman: bool
) -> dict[str, Any]:
    """Return the fields of `HostConfig` that carry out a security context. This blocks."""
    fields = {"ReadonlyRootfs": security.get("readOnlyRootFilesystem", False)}
    options = []
    if not security.get("allowPrivilegeEscalation", True):
        options.append("no-new-privileges")
    if security.get("privileged"):
        return fields | {"Privileged": True, "SecurityOpt": options}

    options += selinux_labels(security)
    options += _seccomp_options(security, config, podman=podman)
    if profile_type(security, "appArmorProfile") == "Unconfined":
        options.append("apparmor=unconfined")
    masked = _masked_paths()
    if podman:
        options.append(f"mask={':'.join(masked)}")
    else:
        fields["MaskedPaths"] = masked
    fields |= _capabilities(security.get("capabilities", {}))
    return fields | {"SecurityOpt": options}


def profile_type(security: Mapping[str, Any], field: str) -> str | None:
    """Return the type of the `seccompProfile` or the `appArmorProfile`, if there is one."""
    profile: Mapping[str, str] = security.get(field, {})
    return profile.get("type")


def selinux_labels(security: Mapping[str, Any]) -> list[str]:
    """Return the entries of `SecurityOpt` that carry out `seLinuxOptions`."""
    parts = security.get("seLinuxOptions", {})
    return [f"label={part}:{value}" for part, value in parts.items() if value]


def _capabilities(capabilities: Mapping[str, Any]) -> dict[str, list[str]]:
    added = _capability_names(capabilities.get("add", ()))
    dropped = _capability_names(capabilities.get("drop", ()))
    # In Kubernetes a drop beats an add of the same name. On an engine it would not.
    return {"CapAdd": sorted(added - dropped), "CapDrop": sorted(dropped)}


def _capability_names(names: Iterable[str]) -> set[str]:
    return {name.upper().removeprefix("CAP_") for name in names}


def _seccomp_options(
    security: Mapping[str, Any], config: DockerConfig, *, podman: bool
) -> list[str]:
    """Return the entry of `SecurityOpt` for seccomp. The engine's own profile needs none."""
    default = "RuntimeDefault" if config.seccomp_default else "Unconfined"
    profile = security.get("seccompProfile", {"type": default})
    if profile["type"] == "Unconfined":
        return ["seccomp=unconfined"]
    if profile["type"] != "Localhost":
        return []

    assert config.seccomp_profile_root
    name = profile["localhostProfile"]  # the API server accepts only a path that descends
    path = config.seccomp_profile_root.expanduser().absolute() / name
    try:
        rules = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        message = f"cannot load the seccomp profile {name}: {error}"
        raise RetryLater(message, reason="CreateContainerError") from error
    if podman:  # it reads the file itself
        return [f"seccomp={path}"]
    return [f"seccomp={json.dumps(rules)}"]


def _masked_paths() -> list[str]:
    thermal_throttles = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/thermal_throttle")
    return [*_MASKED_PATHS, *map(str, thermal_throttles)]
