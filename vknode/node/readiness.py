"""A Node's Ready and NetworkUnavailable conditions, from what the agent knows of its health."""

from collections.abc import Sequence
from dataclasses import dataclass

from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.contract.node import NodeDescription
from vknode.kube.conditions import condition
from vknode.kube.informer import Informer
from vknode.kube.objects import Object
from vknode.node.describe import Undescribed
from vknode.provider_client import PingResult

STARTING = "ProviderStarting"
"""The reason of a Ready condition that is False only because nothing is known yet."""
NODE_PROBLEM = "NodeHasProblem"
"""The reason when the provider reports a problem of one node. The agent itself is in order."""


@dataclass(frozen=True)
class PodAccess:
    """Whether the agent may list what it needs in order to work on pods."""

    allowed: bool | None
    """None until every list has succeeded or one has been denied, whichever comes first."""
    cause: str = ""


ALLOWED = PodAccess(True)
NOT_LISTED = PodAccess(None, "waiting for the first list of pods and Services")


@dataclass(frozen=True, kw_only=True)
class Health:
    ping: PingResult
    pods: PodAccess
    survives_outage: bool


def ready_condition(health: Health, described: NodeDescription | Undescribed) -> Object:
    """A known failure comes before anything that is still undecided."""
    ping, pods, outage = health.ping, health.pods, outage_condition(health)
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
    """Kubernetes answers it with a NoSchedule taint. Ready=False would evict the pods too."""
    if health.survives_outage and health.ping.healthy is False:
        return condition("NetworkUnavailable", True, "ProviderNotReady", health.ping.cause)
    return None


async def follow_pod_access(informers: Sequence[Informer], result: Broadcast[PodAccess]) -> None:
    """Returns once all have listed. After that, an informer's cache outlasts any failure."""
    changes = Changes(
        *(informer.synced for informer in informers), *(informer.denial for informer in informers)
    )
    while pending := [informer for informer in informers if not informer.synced.value]:
        denials = [informer.denial.value for informer in pending if informer.denial.value]
        result.set(PodAccess(False, denials[0]) if denials else NOT_LISTED)
        await changes.wait()
    result.set(ALLOWED)
