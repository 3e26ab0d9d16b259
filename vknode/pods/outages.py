"""This module keeps Kubernetes from evicting work that outlasts an outage of the agent.

Five minutes after a node has turned unreachable, its pods are deleted, and the returning agent
would cancel their jobs. A pod that runs to completion therefore gets its tolerations of those two
taints with no time limit. A pod that always restarts keeps its limit, so that its owner fails over.
The reconciler has each pod protected before it starts, if the provider's pods survive an outage.
"""

import math

import anyio
import structlog

from vknode.kube.client import Client
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, is_terminal, path_of, uid_of

log = structlog.get_logger()

WITHOUT_PERMISSION = "an outage of the agent that lasts five minutes will cancel running jobs"
PERMISSION_FIX = (
    "use a ServiceAccount that may patch pods: the chart's rbac.patchPods, or"
    " deploy/components/patch-pods"
)
_OUTAGE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_PERMISSION_LIFE = 300  # seconds for which the server's answer is believed


def lasting_tolerations(manifest: Object) -> list[Object] | None:
    """Return the tolerations with which a pod outlasts any outage, or None to change nothing."""
    spec = manifest["spec"]
    is_over = is_terminal(manifest) or "deletionTimestamp" in manifest["metadata"]
    if is_over or spec["restartPolicy"] == "Always":
        return None
    current = spec.get("tolerations", [])
    wanted = [_without_outage_limit(toleration) for toleration in current]
    for key in _OUTAGE_TAINTS:
        if not _tolerated_for_ever(wanted, key):
            wanted.insert(0, {"key": key, "operator": "Exists", "effect": "NoExecute"})
    return wanted if wanted != current else None


class EvictionGuard:
    """This gives pods their lasting tolerations, if the agent has the right to patch pods."""

    def __init__(self, client: Client, informer: Informer) -> None:
        self._client = client
        self._informer = informer
        self._asking = anyio.Lock()
        self._asked_at = -math.inf
        self._allowed: bool | None = None

    async def protect(self, manifest: Object) -> None:
        """Change the pod's tolerations, if it needs that and we may. Raises ApiError."""
        tolerations = lasting_tolerations(manifest)
        if tolerations and await self._may_patch():
            patch = {"metadata": {"uid": uid_of(manifest)}, "spec": {"tolerations": tolerations}}
            patched = await self._client.patch(path_of(manifest), patch)
            self._informer.wrote(patched)

    async def _may_patch(self) -> bool:
        """Say whether we may patch pods, and warn when that first turns out not to be so."""
        async with self._asking:
            if anyio.current_time() >= self._asked_at + _PERMISSION_LIFE:
                allowed = await self._client.is_allowed({"verb": "patch", "resource": "pods"})
                has_warned = self._allowed is False
                if not allowed and not has_warned:
                    log.warning("pods.evictable", cause=WITHOUT_PERMISSION, hint=PERMISSION_FIX)
                self._allowed = allowed
                self._asked_at = anyio.current_time()
        return bool(self._allowed)


def _without_outage_limit(toleration: Object) -> Object:
    """Take the time limit off a toleration that names an outage's taint, and off no other."""
    if toleration.get("key") not in _OUTAGE_TAINTS:
        return toleration
    return {key: value for key, value in toleration.items() if key != "tolerationSeconds"}


def _tolerated_for_ever(tolerations: list[Object], key: str) -> bool:
    """Say whether a taint is tolerated with no time limit. Kubernetes goes by the first match."""
    for toleration in tolerations:
        if _tolerates(toleration, key):
            return "tolerationSeconds" not in toleration
    return False


def _tolerates(toleration: Object, key: str) -> bool:
    """Say whether a toleration matches the NoExecute taint of this key, which has no value."""
    matches_key = toleration.get("key", "") in ("", key)
    matches_effect = toleration.get("effect", "") in ("", "NoExecute")
    matches_value = toleration.get("operator") == "Exists" or not toleration.get("value")
    return matches_key and matches_effect and matches_value
