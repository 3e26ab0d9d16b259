"""Usage, from the remote's metrics API.

That API gives CPU as a rate, and a kubelet gives a total. So the rate is added up over the time
between requests, and whoever divides two totals by that time gets the rate back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from vknode import Run, Stats, Usage
from vknode.contract.published import time_from
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object, container_statuses_of, name_of
from vknode.values import parse_quantity


async def read_metrics(client: Client, label: tuple[str, str]) -> list[Object]:
    """The PodMetrics of our pods."""
    try:
        query = {"labelSelector": "=".join(label)}
        return list((await client.get("/apis/metrics.k8s.io/v1beta1/pods", query))["items"] or ())
    except ApiError as error:
        hint = ": install metrics-server there" if error.code == 404 else ""
        raise RuntimeError(f"the remote cluster gives no usage: {error}{hint}") from None


@dataclass
class _Total:
    until: datetime
    cpu_seconds: float = 0


class Meter:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str, datetime | None], _Total] = {}
        self._node_cpu_seconds = 0.0  # it must not fall when a container ends

    def stats(self, runs: Sequence[Run], metrics: Sequence[Object], now: datetime) -> Stats:
        """`runs` are all the running containers. One without metrics is left out."""
        measured = {
            (name_of(pod), container["name"]): container["usage"]
            for pod in metrics
            for container in pod.get("containers") or ()
        }
        before, self._totals, containers = self._totals, {}, {}
        for run in runs:
            key = run.key, run.container, (began := _started_at(run))
            total = self._totals[key] = before.get(key) or _Total(began or now)
            if usage := measured.get((run.key, run.container)):
                elapsed = max(0, (now - total.until).total_seconds())
                spent = float(parse_quantity(usage.get("cpu", "0"))) * elapsed
                total.until, total.cpu_seconds = now, total.cpu_seconds + spent
                self._node_cpu_seconds += spent if key in before else 0
                containers[run.key, run.container] = Usage(
                    cpu_seconds=total.cpu_seconds,
                    memory_bytes=int(parse_quantity(usage.get("memory", "0"))),
                )
        memory = sum(usage.memory_bytes for usage in containers.values())
        node = Usage(cpu_seconds=self._node_cpu_seconds, memory_bytes=memory)
        return Stats(containers=containers, node=node)


def _started_at(run: Run) -> datetime | None:
    state = container_statuses_of(run.manifest).get(run.container, {}).get("state", {})
    return time_from(state.get("running", {}).get("startedAt"))
