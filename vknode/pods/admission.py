"""Why a pod may not run here. Such a pod waits: a Failed one would be re-created without end."""

from collections.abc import Collection

from vknode.contract.provider import Provider
from vknode.contract.state import Waiting
from vknode.kube.objects import Object
from vknode.pods.resolve.volumes import is_default_token, kind_of, mountable


def refusal(
    pod: Object, node: Object, our_taints: Collection[str], provider: Provider, name: str
) -> Waiting | None:
    spec = pod["spec"]
    if taint := _evaded_taint(pod, node, our_taints):
        message = f"a DaemonSet runs on this virtual node only if it tolerates {taint} by key"
        return Waiting(reason="NotTolerated", message=message)
    lacking = [
        f"{kind_of(volume)} volumes ({volume['name']})"
        for volume in spec.get("volumes", ())
        if not (mountable(volume, provider.volume_kinds) or is_default_token(volume))
    ]
    if spec.get("initContainers") and not provider.runs_init_containers:
        lacking.append("init containers")
    if lacking:
        message = f"provider {name} does not support {', '.join(lacking)}"
        return Waiting(reason="Unsupported", message=message)
    if why := provider.refusal(pod):
        return Waiting(reason="Refused", message=f"provider {name} refuses the pod: {why}")
    return None


def _evaded_taint(pod: Object, node: Object, ours: Collection[str]) -> str | None:
    """Agents such as kube-proxy tolerate everything, but were never meant for a virtual node."""
    if all(owner["kind"] != "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ())):
        return None
    tolerated = {each.get("key") for each in pod["spec"].get("tolerations", ())}
    keys = (taint["key"] for taint in node["spec"].get("taints", ()))
    return next((key for key in keys if key in ours and key not in tolerated), None)
