"""Why a pod may not run here. Such a pod waits: a Failed one would be re-created without end."""

from collections.abc import Collection, Iterator

from vknode.contract.pod import containers_of
from vknode.contract.provider import overrides
from vknode.contract.restarts import is_sidecar
from vknode.contract.state import Blocked
from vknode.errors import explain
from vknode.kube.objects import Object
from vknode.pods.resolve.volumes import is_default_token, kind_of, mountable
from vknode.provider_client import ProviderClient
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.handlers import handlers_of


def refusal(
    pod: Object, node: Object, our_taints: Collection[str], provider: ProviderClient
) -> Blocked | None:
    """The first reason that applies. The provider is asked last."""
    if taint := _evaded_taint(pod, node, our_taints):
        message = f"a DaemonSet runs on this virtual node only if it tolerates {taint} by key"
        return Blocked(reason="NotTolerated", message=message)
    if features := ", ".join(_undeclared(pod, provider)):
        message = f"provider {provider.spec.name} does not support {features}"
        return Blocked(reason="Unsupported", message=message)
    return provider_refusal(pod, provider)


def provider_refusal(pod: Object, provider: ProviderClient) -> Blocked | None:
    """Asked again before each container's start: this agent may be stricter than the last."""
    name, runtime = provider.spec.name, provider.runtime
    try:
        why = (runtime and next(_beyond(runtime, pod), None)) or provider.refusal(pod)
    except Exception as error:
        return Blocked(reason="ProviderError", message=explain(error))
    message = f"provider {name} refuses the pod: {why}"
    return Blocked(reason="Refused", message=message) if why else None


def ignored(pod: Object, provider: ProviderClient) -> str | None:
    """What will not be carried out, though the pod may run."""
    if not provider.declared.runs_probes and any(any(handlers_of(c)) for c in containers_of(pod)):
        return f"provider {provider.spec.name} does not carry out probes or lifecycle hooks"
    return None


def _evaded_taint(pod: Object, node: Object, ours: Collection[str]) -> str | None:
    """Agents such as kube-proxy tolerate everything, but were never meant for a virtual node."""
    if all(owner["kind"] != "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ())):
        return None
    tolerated = {toleration.get("key") for toleration in pod["spec"].get("tolerations", ())}
    keys = (taint["key"] for taint in node["spec"].get("taints", ()))
    return next((key for key in keys if key in ours and key not in tolerated), None)


def _undeclared(pod: Object, provider: ProviderClient) -> Iterator[str]:
    for volume in pod["spec"].get("volumes", ()):
        if not (mountable(volume, provider.declared.volume_kinds) or is_default_token(volume)):
            yield f"{kind_of(volume)} volumes ({volume['name']})"
    if pod["spec"].get("initContainers") and not provider.declared.runs_init_containers:
        yield "init containers"


def _beyond(runtime: ContainerRuntime, pod: Object) -> Iterator[str]:
    """What the pod asks of its containers that vknode cannot do on this runtime."""
    sidecars = list(filter(is_sidecar, pod["spec"].get("initContainers", ())))
    we_perform = not runtime.skips_probes and type(runtime).perform is ContainerRuntime.perform
    for container in containers_of(pod):
        if "restartPolicy" in container and container not in sidecars:
            yield "a container's own restartPolicy is not supported"
        for handler in handlers_of(container) if we_perform else ():
            if "grpc" in handler:
                yield "gRPC probes are not supported"
            if "exec" in handler and not overrides(runtime, "exec"):
                yield "exec probes and hooks are not supported"
