"""From requests and limits to the engine's options. No I/O."""

from collections.abc import Mapping

from vknode.contract.pod import Container, Pod

_CPU_PERIOD = 100_000


def resources(pod: Pod, container: Container, node_memory: int) -> dict[str, int]:
    """A part of `HostConfig`. Where a container has no limit of its own, it has the pod's."""
    limits = {**pod.limits, **{name: limit for name, limit in container.limits.items() if limit}}
    memory, cpu = int(limits.get("memory", 0)), limits.get("cpu", 0)
    request = container.requests.get("cpu", cpu)
    return {
        "Memory": memory,
        "MemorySwap": memory,
        "CpuPeriod": _CPU_PERIOD if cpu else 0,
        "CpuQuota": max(1000, round(cpu * _CPU_PERIOD)) if cpu else 0,
        "CpuShares": min(max(2, round(request * 1000) * 1024 // 1000), 262_144),
        "OomScoreAdj": _oom_score_adjustment(pod, container.requests, node_memory),
    }


def _oom_score_adjustment(pod: Pod, requests: Mapping[str, float], node_memory: int) -> int:
    """A kubelet's, except for Guaranteed: going below 0 takes a privilege that engines may lack."""
    match pod.manifest.get("status", {}).get("qosClass"):
        case "BestEffort":
            return 1000
        case "Burstable":
            return min(max(3, 1000 - int(1000 * requests.get("memory", 0)) // node_memory), 999)
    return 0
