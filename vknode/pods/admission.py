"""Why a pod may not run here.

A pod that does not fit or match the node fails, as on a kubelet, so that its owner tries elsewhere.
Any other waits: the scheduler would send each replacement here again, without end.
"""

from collections.abc import Collection, Iterator

from vknode.contract.pod import containers_of
from vknode.contract.provider import overrides
from vknode.contract.state import Blocked
from vknode.errors import explain
from vknode.kube.objects import Object
from vknode.pods.fields import field_warnings
from vknode.pods.fit import Footprint, misfits, missing_resources
from vknode.pods.resolve.volumes import is_default_token, kind_of, mountable
from vknode.pods.status.pod import Rejection
from vknode.provider_client import ProviderClient
from vknode.runtime.base import ContainerRuntime
from vknode.runtime.handlers import handlers_of


def refusal(
    pod: Object,
    node: Object,
    our_taints: Collection[str],
    provider: ProviderClient,
    others: Collection[Footprint] | None,
) -> Blocked | Rejection | None:
    """The first reason that applies. `others` is None if the pod's fit is not to be checked."""
    if taint := _evaded_taint(pod, node, our_taints):
        message = f"a DaemonSet runs on this virtual node only if it tolerates {taint} by key"
        return Blocked(reason="NotTolerated", message=message)
    for reason, message in misfits(pod, node, others) if others is not None else ():
        return Rejection(reason, f"Pod was rejected: {message}")
    if features := ", ".join(_undeclared(pod, provider)):
        message = f"provider {provider.spec.name} does not support {features}"
        return Blocked(reason="Unsupported", message=message)
    if refused := provider_refusal(pod, provider):
        return refused
    if others is not None and (missing := missing_resources(pod, node)):
        return Blocked(reason="Refused", message=f"the node has no {', '.join(missing)}")
    return None


def provider_refusal(pod: Object, provider: ProviderClient) -> Blocked | None:
    """Asked again before each container's start: this agent may be stricter than the last."""
    name, runtime = provider.spec.name, provider.runtime
    try:
        why = (runtime and next(_beyond(runtime, pod), None)) or provider.refusal(pod)
    except Exception as error:
        return Blocked(reason="ProviderError", message=explain(error))
    message = f"provider {name} refuses the pod: {why}"
    return Blocked(reason="Refused", message=message) if why else None


def ignored(pod: Object, provider: ProviderClient) -> Iterator[tuple[str, str]]:
    """Warnings about what will not be carried out, though the pod may run."""
    name = provider.spec.name
    if not provider.declared.runs_probes and any(any(handlers_of(c)) for c in containers_of(pod)):
        yield "ProbesIgnored", f"provider {name} does not carry out probes or lifecycle hooks"
    yield from field_warnings(pod, name)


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
    we_perform = not runtime.skips_probes and type(runtime).perform is ContainerRuntime.perform
    handlers = (handler for container in containers_of(pod) for handler in handlers_of(container))
    if we_perform and not overrides(runtime, "exec") and any("exec" in h for h in handlers):
        yield "exec probes and hooks are not supported"
