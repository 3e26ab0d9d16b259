"""What a pod may ask of its containers that vknode cannot do on a given runtime."""

from collections.abc import Mapping
from typing import Any

from vknode.contract.pod import containers_of
from vknode.contract.provider import overrides
from vknode.contract.restarts import is_sidecar
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.handlers import handlers_of


def lack(runtime: ContainerRuntime, manifest: Mapping[str, Any]) -> str | None:
    sidecars = [each for each in manifest["spec"].get("initContainers", ()) if is_sidecar(each)]
    we_perform = not runtime.skips_probes and type(runtime).perform is ContainerRuntime.perform
    for container in containers_of(manifest):
        if "restartPolicy" in container and container not in sidecars:
            return "a container's own restartPolicy is not supported"
        for handler in handlers_of(container) if we_perform else ():
            if "grpc" in handler:
                return "gRPC probes are not supported"
            if "exec" in handler and not overrides(runtime, "exec"):
                return "exec probes and hooks are not supported"
    return None
