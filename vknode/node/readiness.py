"""This module derives a Node's Ready and NetworkUnavailable conditions from the agent's health.

A node is Ready when the provider answers its ping, has described the node, and the agent can list
pods. Each of those may also be undecided, as just after a start. `desired.py` marks such a
condition, so that a restart of the agent does not make a Ready Node flap.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vknode.backend.hosted import PingResult
from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.contract.node import NodeDescription
from vknode.kube.conditions import condition
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, conditions_of
from vknode.node.polling import Undescribed

STARTING = "ProviderStarting"
"""This is the reason of a Ready condition that is False only because nothing is known yet."""
NODE_PROBLEM = "NodeHasProblem"
"""This is the reason when the provider reports a problem of one node. The agent is in order."""


@dataclass(frozen=True)
class PodAccess:
    """This says whether the agent may list what it needs in order to work on pods."""

    allowed: bool | None
    """This is None until every list has succeeded or one has been denied."""
    cause: str = ""


ALLOWED = PodAccess(True)
NOT_LISTED = PodAccess(None, "waiting for the first list of pods and Services")


@dataclass(frozen=True, kw_only=True)
class Health:
    """This is the part of a node's readiness that is the same for all the nodes of an agent."""

    ping: PingResult
    pods: PodAccess
    survives_outage: bool
    """This says whether the provider's pods run on while it cannot be reached."""


def ready_condition(health: Health, described: NodeDescription | Undescribed) -> Object:
    """Return the Ready condition. A known failure comes before anything that is undecided."""
    ping = health.ping
    pods = health.pods
    outage = outage_condition(health)
    if ping.healthy is False and not outage:
        return condition("Ready", False, "ProviderNotReady", ping.cause)
    if pods.allowed is False:
        return condition("Ready", False, "CannotListPods", pods.cause)
    if isinstance(described, NodeDescription) and described.problem:
        return condition("Ready", False, NODE_PROBLEM, described.problem)
    if ping.healthy is None:
        return condition("Ready", False, STARTING, ping.cause)
    if pods.allowed is None:
        return condition("Ready", False, STARTING, pods.cause)
    if outage:
        return condition("Ready", True, "ProviderUnreachable", "its pods run on during the outage")
    if isinstance(described, Undescribed):
        return condition("Ready", False, STARTING, described.cause)
    return condition("Ready", True, "ProviderReady", "the provider answers its ping")


def outage_condition(health: Health) -> Object | None:
    """Return NetworkUnavailable if the provider is away and its pods run on, or else None.

    Kubernetes answers that condition with a NoSchedule taint. Ready=False would evict the pods too.
    """
    if health.survives_outage and health.ping.healthy is False:
        return condition("NetworkUnavailable", True, "ProviderNotReady", health.ping.cause)
    return None


def published_ready(node: Object | None) -> Object:
    """Return the Ready condition that a Node has, or an empty dict if there is none."""
    return conditions_of(node or {}).get("Ready", {})


async def follow_pod_access(informers: Sequence[Informer], result: Broadcast[PodAccess]) -> None:
    """Publish whether the informers may list, and return once all have listed.

    After that, an informer's cache outlasts any failure.
    """
    changes = Changes(
        *(informer.synced for informer in informers),
        *(informer.denial for informer in informers),
    )
    while True:
        pending = [informer for informer in informers if not informer.synced.value]
        if not pending:
            result.set(ALLOWED)
            return
        denials = [informer.denial.value for informer in pending if informer.denial.value]
        if denials:
            result.set(PodAccess(False, denials[0]))
        else:
            result.set(NOT_LISTED)
        await changes.wait()
