"""The reasons for which a pod may not run here. No I/O. `gate.py` asks for them.

A pod that does not fit or match the node fails, as on a kubelet, so that its owner tries elsewhere.
That is a `Rejection`. Any other is `Held`, and waits: the scheduler would send each replacement
here again, without end.

A new reason that holds for every provider belongs in `refusal`. One that concerns a single provider
belongs in that provider's own `refusal` method.
"""

from collections.abc import Collection, Iterable, Iterator

from vknode.backend.capabilities import Capabilities
from vknode.backend.client import ProviderClient
from vknode.contract.state import Held
from vknode.errors import explain
from vknode.kube.objects import Object, phase_of
from vknode.pods.fields import field_warnings
from vknode.pods.fit import (
    Footprint,
    misfits,
    misfits_of_pod_alone,
    missing_resources,
    resources_by_dra,
)
from vknode.pods.resolve.volumes import is_default_token, kind_of, mountable
from vknode.pods.status.pod import Rejection
from vknode.pods.taints import TaintRules, is_daemon
from vknode.podspec.containers import containers_of, handlers_of


def not_tolerated(
    manifest: Object, node: Object, taints: TaintRules, capabilities: Capabilities
) -> Held | None:
    """Hold a new pod that did not ask for this node, if it is a daemon or would be simulated."""
    if not (capabilities.simulates or is_daemon(manifest)):
        return None
    key = taints.unnamed_key(manifest, node)
    if not key:
        return None
    subject = "this node only simulates pods, so a pod" if capabilities.simulates else "a DaemonSet"
    message = f"{subject} runs here only if it tolerates {key} by key"
    return Held(reason="NotTolerated", message=message)


def refusal(
    manifest: Object, node: Object, provider: ProviderClient, others: Collection[Footprint] | None
) -> Held | Rejection | None:
    """Return the first reason for which the pod may not run, if there is one.

    `others` is the room that the node's other pods take, or None if the fit is not to be checked.
    """
    capabilities = provider.capabilities_for(manifest)
    problems: Iterable[tuple[str, str]] = ()
    if others is not None:
        problems = misfits(manifest, node, others)
    elif capabilities.simulates and phase_of(manifest) != "Running":
        problems = misfits_of_pod_alone(manifest, node)
    for reason, message in problems:
        return Rejection(reason, f"Pod was rejected: {message}")
    features = ", ".join(_unsupported_features(manifest, capabilities))
    if features:
        message = f"provider {provider.name} does not support {features}"
        return Held(reason="Unsupported", message=message)
    refused = provider_refusal(manifest, provider)
    if refused:
        return refused
    if others is not None:
        missing = missing_resources(manifest, node)
        if capabilities.simulates:
            missing = sorted(set(missing) - resources_by_dra(manifest))
        if missing:
            return Held(reason="Refused", message=f"the node has no {', '.join(missing)}")
    return None


def provider_refusal(manifest: Object, provider: ProviderClient) -> Held | None:
    """Return the provider's own reason, if it has one.

    This is asked again before each container's start, since this agent may be stricter than the one
    that admitted the pod.
    """
    why: str | None
    if provider.capabilities.refuses_exec_handlers and _has_exec_handler(manifest):
        why = "exec probes and hooks are not supported"
    else:
        try:
            why = provider.refusal(manifest)
        except Exception as error:
            return Held(reason="ProviderError", message=explain(error))
    if not why:
        return None
    return Held(reason="Refused", message=f"provider {provider.name} refuses the pod: {why}")


def ignored(manifest: Object, provider: ProviderClient) -> Iterator[tuple[str, str]]:
    """Yield the reason and message of a Warning for each thing that will not be carried out."""
    if not provider.capabilities.runs_probes and any(_handlers_in(manifest)):
        message = f"provider {provider.name} does not carry out probes or lifecycle hooks"
        yield "ProbesIgnored", message
    yield from field_warnings(manifest, provider.name)


def _unsupported_features(manifest: Object, capabilities: Capabilities) -> Iterator[str]:
    for volume in manifest["spec"].get("volumes", ()):
        if not (mountable(volume, capabilities.volume_kinds) or is_default_token(volume)):
            yield f"{kind_of(volume)} volumes ({volume['name']})"
    if manifest["spec"].get("initContainers") and not capabilities.runs_init_containers:
        yield "init containers"


def _has_exec_handler(manifest: Object) -> bool:
    return any("exec" in handler for handler in _handlers_in(manifest))


def _handlers_in(manifest: Object) -> Iterator[Object]:
    for container in containers_of(manifest):
        yield from map(dict, handlers_of(container))
