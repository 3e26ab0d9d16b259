"""From a pod to what the engine is asked to create. No I/O."""

from collections.abc import Mapping
from typing import Any

from vknode.contract.pod import Container, Mount, Pod
from vknode.contract.state import RetryLater

_CPU_PERIOD = 100_000


def sandbox_spec(pod: Mapping[str, Any], image: str, network: str) -> dict[str, Any]:
    """The container that holds a pod's network."""
    spec = pod["spec"]
    network = "host" if spec.get("hostNetwork") else network
    ports: dict[str, list[dict[str, str]]] = {}
    for port in (port for container in all_containers(pod) for port in container.get("ports", ())):
        if port.get("hostPort") and network != "host":
            binding = {"HostIp": port.get("hostIP", ""), "HostPort": str(port["hostPort"])}
            inside = f"{port['containerPort']}/{port['protocol'].lower()}"
            ports.setdefault(inside, []).append(binding)
    aliases = spec.get("hostAliases", ())
    return {
        "Image": image,
        "Hostname": _hostname(pod),
        "ExposedPorts": {port: {} for port in ports},
        "HostConfig": {
            "NetworkMode": network,
            "IpcMode": "host" if spec.get("hostIPC") else "shareable",
            "PortBindings": ports,
            "ExtraHosts": [
                f"{name}:{alias['ip']}" for alias in aliases for name in alias["hostnames"]
            ],
            "CapDrop": ["ALL"],
        },
    }


def container_spec(pod: Pod, container: Container, sandbox: str, image_user: str) -> dict[str, Any]:
    spec, own, shared = pod.manifest["spec"], container.manifest, f"container:{sandbox}"
    security = spec.get("securityContext", {}) | own.get("securityContext", {})
    groups = [*security.get("supplementalGroups", ()), security.get("fsGroup")]
    memory, cpu = int(container.limits.get("memory", 0)), container.limits.get("cpu", 0)
    pids = shared if spec.get("shareProcessNamespace") else ""
    may_escalate = security.get("allowPrivilegeEscalation", True)
    env = {"HOSTNAME": _hostname(pod.manifest), **container.env}
    return {
        "Image": container.image,
        # An entry point of our own also drops the image's arguments, as Kubernetes wants.
        "Entrypoint": list(container.command) or None,
        "Cmd": list(container.args) or None,
        "Env": [f"{name}={value}" for name, value in env.items()],
        "WorkingDir": own.get("workingDir", ""),
        "User": _user(security, image_user),
        "Tty": own.get("tty", False),
        "OpenStdin": own.get("stdin", False),
        "StdinOnce": own.get("stdinOnce", False),
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "NetworkMode": shared,
            "IpcMode": "host" if spec.get("hostIPC") else shared,
            "PidMode": "host" if spec.get("hostPID") else pids,
            "Mounts": [_bind(mount) for mount in container.mounts],
            "Memory": memory,
            "MemorySwap": memory,
            "CpuPeriod": _CPU_PERIOD if cpu else 0,
            "CpuQuota": max(1000, round(cpu * _CPU_PERIOD)) if cpu else 0,
            "CpuShares": max(2, round(container.requests.get("cpu", 0) * 1024)),
            "GroupAdd": [str(group) for group in groups if group is not None],
            "Privileged": security.get("privileged", False),
            "CapAdd": security.get("capabilities", {}).get("add", []),
            "CapDrop": security.get("capabilities", {}).get("drop", []),
            "ReadonlyRootfs": security.get("readOnlyRootFilesystem", False),
            "SecurityOpt": [] if may_escalate else ["no-new-privileges"],
        },
    }


def all_containers(pod: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def _bind(mount: Mount) -> dict[str, Any]:
    source = str(mount.local_path)
    return {"Type": "bind", "Source": source, "Target": mount.path, "ReadOnly": mount.read_only}


def _hostname(pod: Mapping[str, Any]) -> str:
    return str(pod["spec"].get("hostname") or pod["metadata"]["name"])[:63].rstrip("-.")


def _user(security: Mapping[str, Any], image_user: str) -> str:
    user = str(security.get("runAsUser", image_user.partition(":")[0] or 0))
    if security.get("runAsNonRoot") and not (user.isdecimal() and int(user)):
        message = f"it has runAsNonRoot, but its user {user!r} may be root: set runAsUser"
        raise RetryLater(message, reason="CreateContainerConfigError")
    if "runAsGroup" in security:
        return f"{user}:{security['runAsGroup']}"
    return user if "runAsUser" in security else image_user
