"""From a pod to what the engine is asked to create. No I/O."""

from collections.abc import Mapping
from typing import Any

from vknode.contract.pod import Container, Pod
from vknode.contract.state import RetryLater
from vknode.providers.docker.security import selinux_labels

_HOSTNAME_LIMIT = 64


def sandbox_spec(
    pod: Mapping[str, Any], image: str, network: str, cluster_domain: str
) -> dict[str, Any]:
    """The container that holds a pod's namespaces."""
    spec, security = pod["spec"], pod["spec"].get("securityContext", {})
    network = "host" if spec.get("hostNetwork") else network
    ports: dict[str, list[dict[str, str]]] = {}
    for port in (port for container in all_containers(pod) for port in container.get("ports", ())):
        if port.get("hostPort") and network != "host":
            binding = {"HostIp": port.get("hostIP", ""), "HostPort": str(port["hostPort"])}
            inside = f"{port['containerPort']}/{port['protocol'].lower()}"
            ports.setdefault(inside, []).append(binding)
    return {
        "Image": image,
        "Hostname": _hostname(pod, cluster_domain),
        "ExposedPorts": {port: {} for port in ports},
        "HostConfig": {
            "NetworkMode": network,
            "IpcMode": "host" if spec.get("hostIPC") else "shareable",
            "UTSMode": "host" if spec.get("hostNetwork") else "",
            "PortBindings": ports,
            "Sysctls": {
                sysctl["name"].replace("/", "."): sysctl["value"]
                for sysctl in security.get("sysctls", ())
            },
            "SecurityOpt": selinux_labels(security),
            "CapDrop": ["ALL"],
        },
    }


def process_spec(container: Container, hostname: str) -> dict[str, Any]:
    own, env = container.manifest, {"HOSTNAME": hostname, **container.env}
    return {
        "Image": container.image,
        # An entry point of our own also drops the image's arguments, as Kubernetes wants.
        "Entrypoint": list(container.command) or None,
        "Cmd": list(container.args) or None,
        "Env": [f"{name}={value}" for name, value in env.items()],
        "WorkingDir": own.get("workingDir", ""),
        "Tty": own.get("tty", False),
        "OpenStdin": own.get("stdin", False),
        "StdinOnce": own.get("stdinOnce", False),
        "Healthcheck": {"Test": ["NONE"]},
    }


def namespaces(pod: Pod, container: Container, sandbox: str, *, podman: bool) -> dict[str, str]:
    """A part of `HostConfig`. On Docker, the host name comes with the network."""
    spec, shared = pod.manifest["spec"], f"container:{sandbox}"
    pids = "host" if spec.get("hostPID") else shared if spec.get("shareProcessNamespace") else ""
    if not pids and (target := container.manifest.get("targetContainerName")):
        pids = f"container:{_running_id(pod.manifest, target)}"
    return {
        "NetworkMode": shared,
        "IpcMode": "host" if spec.get("hostIPC") else shared,
        "UTSMode": "host" if spec.get("hostNetwork") else shared if podman else "",
        "PidMode": pids,
    }


def all_containers(pod: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def _running_id(pod: Mapping[str, Any], name: str) -> str:
    for key in ("containerStatuses", "initContainerStatuses"):
        for status in pod.get("status", {}).get(key, ()):
            if status["name"] == name and "running" in status.get("state", {}):
                return str(status["containerID"].rpartition("://")[2])
    message = f"its target container {name} is not running"
    raise RetryLater(message, reason="CreateContainerConfigError")


def _hostname(pod: Mapping[str, Any], cluster_domain: str) -> str:
    """The same as `Pod.hostname`, which is not at hand when a sandbox is opened."""
    spec, metadata = pod["spec"], pod["metadata"]
    if spec.get("hostNetwork"):
        return ""
    name = str(spec.get("hostname") or metadata["name"])[:63].rstrip("-.")
    if spec.get("setHostnameAsFQDN") and spec.get("subdomain"):
        name += f".{spec['subdomain']}.{metadata['namespace']}.svc.{cluster_domain}"
    if len(name) > _HOSTNAME_LIMIT:
        raise ValueError(f"the host name {name} is longer than {_HOSTNAME_LIMIT} characters")
    return name
