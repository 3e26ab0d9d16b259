"""The usage of remote containers, from the remote's metrics API.

That API gives CPU as a rate, and a kubelet gives a total. So the rate is added up over the time
between requests, and whoever divides two totals by that time gets the rate back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus

from vknode import Run, Stats, Usage
from vknode.backend.published import time_from
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object, container_statuses_of, name_of
from vknode.podspec.values import parse_quantity
from vknode.providers.cluster.records import OwnerLabel, selector_of


async def read_metrics(client: Client, label: OwnerLabel) -> list[Object]:
    """Return the PodMetrics of our pods, or raise a RuntimeError that says why there are none."""
    query = {"labelSelector": selector_of(label)}
    try:
        listed = await client.get("/apis/metrics.k8s.io/v1beta1/pods", query)
    except ApiError as error:
        hint = ": install metrics-server there" if error.code == HTTPStatus.NOT_FOUND else ""
        raise RuntimeError(f"the remote cluster gives no usage: {error}{hint}") from None
    return list(listed["items"] or ())


@dataclass
class _CpuTotal:
    """This is the CPU time of one container, from its start until a certain moment."""

    until: datetime
    seconds: float = 0

    def advance(self, cores: float, now: datetime) -> float:
        """Count the time until now at this rate, and return the CPU seconds that this adds."""
        elapsed = max(0, (now - self.until).total_seconds())
        spent = cores * elapsed
        self.seconds += spent
        self.until = now
        return spent


class UsageTotals:
    """This turns the remote's rates of CPU use into totals, for each container and for the node."""

    def __init__(self) -> None:
        # The key has a container's start time, so that its total begins anew after a restart.
        self._totals: dict[tuple[str, str, datetime | None], _CpuTotal] = {}
        self._node_cpu_seconds = 0.0  # it must not fall when a container ends

    def stats(self, runs: Sequence[Run], metrics: Sequence[Object], now: datetime) -> Stats:
        """Return the usage of `runs`, which must be all running containers, and that of the node.

        A container that has no metrics is left out.
        """
        measured = _usage_by_container(metrics)
        earlier = self._totals
        self._totals = {}
        containers = {}
        for run in runs:
            began = _started_at(run)
            key = (run.key, run.container, began)
            total = earlier.get(key) or _CpuTotal(until=began or now)
            self._totals[key] = total
            usage = measured.get((run.key, run.container))
            if not usage:
                continue
            cores = float(parse_quantity(usage.get("cpu", "0")))
            spent = total.advance(cores, now)
            if key in earlier:  # a first reading covers a whole life, and would be a false spike
                self._node_cpu_seconds += spent
            containers[run.key, run.container] = Usage(
                cpu_seconds=total.seconds,
                memory_bytes=int(parse_quantity(usage.get("memory", "0"))),
            )
        memory = sum(usage.memory_bytes for usage in containers.values())
        node = Usage(cpu_seconds=self._node_cpu_seconds, memory_bytes=memory)
        return Stats(containers=containers, node=node)


def _usage_by_container(metrics: Sequence[Object]) -> dict[tuple[str, str], Object]:
    """Return each container's `usage`, by the name of its pod, which is the key, and its own."""
    measured = {}
    for pod_metrics in metrics:
        for container in pod_metrics.get("containers") or ():
            measured[name_of(pod_metrics), container["name"]] = container["usage"]
    return measured


def _started_at(run: Run) -> datetime | None:
    """Return when a container started, according to the local pod's published status."""
    status = container_statuses_of(run.manifest).get(run.container, {})
    running = status.get("state", {}).get("running", {})
    return time_from(running.get("startedAt"))
