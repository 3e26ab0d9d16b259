"""From a security context to the engine's options."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vknode.contract.state import RetryLater
from vknode.providers.docker.config import DockerConfig

# What Kubernetes hides, which is more than older engines do.
_MASKED_PATHS = (
    *("/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys"),
    *("/proc/latency_stats", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list"),
    *("/proc/timer_stats", "/sys/devices/virtual/powercap", "/sys/firmware"),
)


def security_context(pod: Mapping[str, Any], container: Mapping[str, Any]) -> dict[str, Any]:
    return {**pod["spec"].get("securityContext", {}), **container.get("securityContext", {})}


def confinement(
    security: Mapping[str, Any], config: DockerConfig, *, podman: bool
) -> dict[str, Any]:
    """A part of `HostConfig`. This blocks."""
    options = [] if security.get("allowPrivilegeEscalation", True) else ["no-new-privileges"]
    common = {"ReadonlyRootfs": security.get("readOnlyRootFilesystem", False)}
    if security.get("privileged"):
        return common | {"Privileged": True, "SecurityOpt": options}
    options += (*selinux_labels(security), *_seccomp(security, config, podman=podman))
    if security.get("appArmorProfile", {}).get("type") == "Unconfined":
        options.append("apparmor=unconfined")
    masked = [*_MASKED_PATHS, *map(str, _thermal_throttles())]
    if podman:
        options.append(f"mask={':'.join(masked)}")
    else:
        common["MaskedPaths"] = masked
    return common | _capabilities(security.get("capabilities", {})) | {"SecurityOpt": options}


def selinux_labels(security: Mapping[str, Any]) -> list[str]:
    parts = security.get("seLinuxOptions", {}).items()
    return [f"label={part}:{value}" for part, value in parts if value]


def _capabilities(capabilities: Mapping[str, Any]) -> dict[str, list[str]]:
    """In Kubernetes a drop beats an add of the same name. On an engine it would not."""
    add, drop = (
        {name.upper().removeprefix("CAP_") for name in capabilities.get(key, ())}
        for key in ("add", "drop")
    )
    return {"CapAdd": sorted(add - drop), "CapDrop": sorted(drop)}


def _seccomp(security: Mapping[str, Any], config: DockerConfig, *, podman: bool) -> Iterator[str]:
    default = {"type": "RuntimeDefault" if config.seccomp_default else "Unconfined"}
    profile = security.get("seccompProfile", default)
    if profile["type"] == "Unconfined":
        yield "seccomp=unconfined"
    elif profile["type"] == "Localhost":
        assert config.seccomp_profile_root
        # The API server accepts only a path that descends.
        path = config.seccomp_profile_root.expanduser().absolute() / profile["localhostProfile"]
        try:
            content = json.dumps(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            message = f"cannot load the seccomp profile {profile['localhostProfile']}: {error}"
            raise RetryLater(message, reason="CreateContainerError") from error
        yield f"seccomp={path if podman else content}"


def _thermal_throttles() -> Iterator[Path]:
    return Path("/sys/devices/system/cpu").glob("cpu[0-9]*/thermal_throttle")
