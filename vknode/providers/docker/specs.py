"""What the engine is asked to create for a pod's sandbox and for its containers. No I/O.

The provider puts a container's spec together from the parts here and from those that need I/O,
which are in `security.py`, `accounts.py` and `mounts.py`.
"""

import math
from collections.abc import Mapping
from typing import Any

from vknode.containers.checks import check_hostname
from vknode.contract.pod import Container, Pod
from vknode.contract.state import RetryLater
from vknode.podspec import names
from vknode.podspec.containers import lasting_containers_of
from vknode.providers.docker.security import selinux_labels

TERMINAL_TYPE = "xterm"

# These are a kubelet's values for CPU. The period and the quota are in microseconds.
_CPU_PERIOD = 100_000
_LEAST_CPU_QUOTA = 1000
_SHARES_PER_CORE = 1024
_LEAST_SHARES = 2
_MOST_SHARES = 262_144

_LEAST_MEMORY = 6 * 2**20
"""Docker refuses a lower limit."""

# When the host runs out of memory, the kernel first kills what has the highest score.
_BEST_EFFORT_SCORE = 1000
_MOST_BURSTABLE_SCORE = 999
_LEAST_BURSTABLE_SCORE = 3


def sandbox_spec(
    manifest: Mapping[str, Any], image: str, network: str, cluster_domain: str
) -> dict[str, Any]:
    """Return the spec of the container that holds a pod's namespaces.

    Raises RetryLater if the pod's host name is too long.
    """
    spec = manifest["spec"]
    security = spec.get("securityContext", {})
    if spec.get("hostNetwork"):
        network = "host"
    ports = {} if network == "host" else _port_bindings(manifest)
    sysctls = {
        sysctl["name"].replace("/", "."): sysctl["value"] for sysctl in security.get("sysctls", ())
    }
    hostname = names.hostname(manifest, cluster_domain)
    check_hostname(hostname)
    return {
        "Image": image,
        "Hostname": hostname,
        "ExposedPorts": {port: {} for port in ports},
        "HostConfig": {
            "NetworkMode": network,
            "IpcMode": "host" if spec.get("hostIPC") else "shareable",
            "UTSMode": "host" if spec.get("hostNetwork") else "",
            "PortBindings": ports,
            "Sysctls": sysctls,
            "SecurityOpt": selinux_labels(security),
            "CapDrop": ["ALL"],
        },
    }


def _port_bindings(manifest: Mapping[str, Any]) -> dict[str, list[dict[str, str]]]:
    """Return the host ports of a pod, by the port inside. Plain init containers take none."""
    bindings: dict[str, list[dict[str, str]]] = {}
    for container in lasting_containers_of(manifest):
        for port in container.get("ports", ()):
            if port.get("hostPort"):
                inside = f"{port['containerPort']}/{port['protocol'].lower()}"
                outside = {"HostIp": port.get("hostIP", ""), "HostPort": str(port["hostPort"])}
                bindings.setdefault(inside, []).append(outside)
    return bindings


def process_spec(container: Container, hostname: str, image: Any) -> dict[str, Any]:
    """Return the fields that say what a container runs. `image` is as the engine describes it."""
    declared = container.manifest
    env = {"HOSTNAME": hostname, **container.env}
    image_variables = [entry.partition("=")[0] for entry in image["Config"].get("Env") or ()]
    if declared.get("tty") and "TERM" not in image_variables:
        env.setdefault("TERM", TERMINAL_TYPE)  # the engine's own would not reach an exec
    return {
        "Image": container.image,
        # An entry point of our own also drops the image's arguments, as Kubernetes wants.
        "Entrypoint": list(container.command) or None,
        "Cmd": list(container.args) or None,
        "Env": [f"{name}={value}" for name, value in env.items()],
        "WorkingDir": declared.get("workingDir", ""),
        "Tty": declared.get("tty", False),
        "OpenStdin": declared.get("stdin", False),
        "StdinOnce": declared.get("stdinOnce", False),
        "Healthcheck": {"Test": ["NONE"]},
    }


def namespaces(pod: Pod, container: Container, sandbox: str, *, podman: bool) -> dict[str, str]:
    """Return the fields of `HostConfig` that say whose Linux namespaces a container joins."""
    spec = pod.manifest["spec"]
    of_sandbox = f"container:{sandbox}"
    if spec.get("hostNetwork"):
        uts_mode = "host"
    elif podman:
        uts_mode = of_sandbox
    else:
        uts_mode = ""  # on Docker, the host name comes with the network
    return {
        "NetworkMode": of_sandbox,
        "IpcMode": "host" if spec.get("hostIPC") else of_sandbox,
        "UTSMode": uts_mode,
        "PidMode": _pid_mode(pod, container, of_sandbox),
    }


def _pid_mode(pod: Pod, container: Container, of_sandbox: str) -> str:
    """Return whose processes a container sees. The empty mode stands for only its own."""
    spec = pod.manifest["spec"]
    if spec.get("hostPID"):
        return "host"
    if spec.get("shareProcessNamespace"):
        return of_sandbox
    target = container.manifest.get("targetContainerName")  # from `kubectl debug --target`
    if target:
        return f"container:{_running_id(pod.manifest, target)}"
    return ""


def _running_id(manifest: Mapping[str, Any], name: str) -> str:
    """Return the engine's id of a pod's container, or raise RetryLater if that does not run."""
    pod_status = manifest.get("status", {})
    for field in ("containerStatuses", "initContainerStatuses"):
        for status in pod_status.get(field, ()):
            if status["name"] == name and "running" in status.get("state", {}):
                return str(status["containerID"].rpartition("://")[2])
    message = f"its target container {name} is not running"
    raise RetryLater(message, reason="CreateContainerConfigError")


def resources(pod: Pod, container: Container, node_memory: int) -> dict[str, int]:
    """Return the fields of `HostConfig` for requests and limits.

    Where a container has no limit of its own, it has the pod's. To the engine, 0 means no limit.
    """
    own_limits = {name: limit for name, limit in container.limits.items() if limit}
    limits = {**pod.limits, **own_limits}

    memory = 0
    if limits.get("memory"):
        memory = max(math.ceil(limits["memory"]), _LEAST_MEMORY)

    cores = limits.get("cpu", 0)
    period = 0
    quota = 0
    if cores:
        period = _CPU_PERIOD
        quota = max(round(cores * _CPU_PERIOD), _LEAST_CPU_QUOTA)

    requested_millicores = round(container.requests.get("cpu", cores) * 1000)
    shares = requested_millicores * _SHARES_PER_CORE // 1000
    return {
        "Memory": memory,
        "MemorySwap": memory,  # this is memory and swap together, so there is no swap
        "CpuPeriod": period,
        "CpuQuota": quota,
        "CpuShares": _clamped(shares, _LEAST_SHARES, _MOST_SHARES),
        "OomScoreAdj": _oom_score_adjustment(pod, container.requests, node_memory),
    }


def _oom_score_adjustment(pod: Pod, requests: Mapping[str, float], node_memory: int) -> int:
    """Return the adjustment that a kubelet would make, except that Guaranteed pods get 0.

    A kubelet gives those less, but going below 0 takes a privilege that an engine may lack.
    """
    match pod.manifest.get("status", {}).get("qosClass"):
        case "BestEffort":
            return _BEST_EFFORT_SCORE
        case "Burstable":
            thousandths_of_node = int(1000 * requests.get("memory", 0)) // node_memory
            score = _BEST_EFFORT_SCORE - thousandths_of_node
            return _clamped(score, _LEAST_BURSTABLE_SCORE, _MOST_BURSTABLE_SCORE)
    return 0


def _clamped(value: int, least: int, most: int) -> int:
    return min(max(least, value), most)
