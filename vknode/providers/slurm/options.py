"""The options of sbatch for a pod. This does no I/O.

`chosen_options` merges what the site's configuration and the pod's annotations ask for.
`sbatch_arguments` adds what follows from the pod's spec: CPUs, memory, GPUs and a time limit.
If `layout.py` gives the pod several tasks, every node is asked for what the first one needs.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from vknode import Container, Pod
from vknode.podspec.resources import Amounts, peak_of
from vknode.providers.slurm.annotations import (
    NEED_NO_VALUE,
    PER_NODE,
    usual_name,
    wishes,
    with_usual_names,
)
from vknode.providers.slurm.config import JobOptions, SlurmConfig, minutes_of
from vknode.providers.slurm.formats.calls import PartitionRules
from vknode.providers.slurm.layout import TaskLayout, layout_of

_MEBIBYTE = 2**20
_RUNNER_MEMORY = 96 * _MEBIBYTE
"""This holds the runner with all that probes import, the bridge, and one command of `exec`."""
_MEMORY_BESIDE_A_CONTAINER = {"apptainer": 64 * _MEBIBYTE, "none": 16 * _MEBIBYTE}
_MEMORY_BESIDE_A_TASK = 48 * _MEBIBYTE
"""This holds a `job/task.py`."""
_MEMORY_OF_A_NETWORK = 96 * _MEBIBYTE
"""This holds the pod's gateway, pasta, and the buffers of as many connections as it may have."""
_SRUN_MEMORY = 32 * _MEBIBYTE
_MEBIBYTES_PER_CPU = 2048
"""This stands for the default of a site that has none for each CPU."""
_LONGEST_WARNING = 65535
"""sbatch's `--signal` takes at most so many seconds."""
_NO_TIME_LIMIT = "0"
_ONE_TASK = TaskLayout(nodes=1, per_node=1, mpi="")
_ALWAYS_ALLOWED = ("mpi",)
"""This is an option of srun, which gives a job nothing more of the site."""


def chosen_options(config: SlurmConfig, manifest: Mapping[str, Any]) -> dict[str, str]:
    """Merge the default options, the namespace's, the preset's and the pod's own, in that order.

    Raise ValueError if the pod asks for what it may not have.
    """
    metadata = manifest["metadata"]
    own = wishes(metadata.get("annotations", {}))
    own.pop("job-name", None)  # a job is found by its name, so that is ours
    preset = own.pop("preset", None)

    options = with_usual_names(config.by_option())
    of_namespace = config.per_namespace.get(metadata["namespace"])
    if of_namespace:
        options |= with_usual_names(of_namespace.by_option())
    if preset:
        options |= with_usual_names(_preset_named(config, preset).by_option())
    options |= _checked_wishes(config, own)

    minutes_of(options.get("time", _NO_TIME_LIMIT))  # this raises ValueError if it is malformed
    options.pop("clusters", None)  # every command gets that, not sbatch alone
    return options


def task_layout(config: SlurmConfig, manifest: Mapping[str, Any]) -> TaskLayout | None:
    """Return how a pod's tasks are spread, or None if it runs once. Raises ValueError."""
    return layout_of(chosen_options(config, manifest), manifest, config.runtime)


def spans_tasks(config: SlurmConfig, manifest: Mapping[str, Any]) -> bool:
    """Say whether a pod has several tasks or nodes, which must reach each other.

    That includes a pod that starts its own tasks on other nodes, but none that is refused.
    """
    try:
        has_nodes = chosen_options(config, manifest).get("nodes", "1") != "1"
        return bool(task_layout(config, manifest)) or has_nodes
    except ValueError:
        return False


def runner_arguments(config: SlurmConfig, manifest: Mapping[str, Any]) -> list[str]:
    """Return the arguments of `job/main.py`. Each is one of a few words of ours."""
    layout = task_layout(config, manifest)
    return ["tasks", layout.mpi] if layout else ["job"]


def sbatch_arguments(
    config: SlurmConfig,
    pod: Pod,
    rules: Mapping[str, PartitionRules],
    *,
    own_network: bool = False,
) -> list[str]:
    """Return one word for each option, so that no value can be read as an option."""
    chosen = chosen_options(config, pod.manifest)
    partition_names = chosen.get("partition", "").split(",")
    partitions = [rules.get(name, PartitionRules()) for name in partition_names]
    layout = layout_of(chosen, pod.manifest, config.runtime) or _ONE_TASK
    chosen.pop("mpi", None)
    need = _need_of_pod(pod, layout)
    # Slurm gives a node no more CPUs than its tasks have, so they share out those of sidecars.
    cpus_per_task = _whole_cpus(need["cpu"] / layout.per_node)
    cpus = cpus_per_task * layout.per_node
    warning = min(_grace_period(pod) + 1, _LONGEST_WARNING)
    options = {
        "nodes": str(layout.nodes),
        "ntasks": str(layout.nodes * layout.per_node),
        "cpus-per-task": str(cpus_per_task),
        "comment": f"{pod.namespace}/{pod.name}",
        "signal": f"B:URG@{warning}",  # see job/time_limit.py
    }
    if layout != _ONE_TASK:
        options[PER_NODE] = str(layout.per_node)
    overhead = _overhead(need, layout, config.runtime, own_network=own_network)
    memory = _memory(pod, layout, overhead, partitions[0], cpus)
    if memory and not any(name.startswith("mem-per-") for name in chosen):
        options["mem"] = f"{math.ceil(memory / _MEBIBYTE)}M"
    if need["gpu"] and not any(name.startswith("gpus") for name in chosen):
        options["gres"] = f"gpu:{int(need['gpu'])}"
    options |= chosen
    minutes = _minutes_for_deadline(pod, chosen, partitions)
    if minutes is not None:
        options["time"] = str(minutes)
    return [_as_word(name, value) for name, value in options.items()]


def _preset_named(config: SlurmConfig, name: str) -> JobOptions:
    if name not in config.presets:
        known = ", ".join(config.presets) or "none"
        raise ValueError(f"there is no preset {name!r}; the presets are: {known}")
    return config.presets[name]


def _checked_wishes(config: SlurmConfig, own: Mapping[str, str]) -> dict[str, str]:
    """Return a pod's own options, without those that lack a value. Raises ValueError."""
    allowed = {*map(usual_name, config.allowed_options), *_ALWAYS_ALLOWED}
    checked = {}
    for name, value in own.items():
        if name not in allowed:
            problem = f"the sbatch option --{name} is not in `allowedOptions`"
            if name == "network":
                problem += ". To choose a pod's network, set slurm.vknode/network to pod or host"
            raise ValueError(problem)
        if not value and name in ("nodes", PER_NODE):
            raise ValueError(f"--{name} needs a number")
        if not value.isprintable():
            raise ValueError(f"the value of --{name} has a control character")
        if value or name in NEED_NO_VALUE:  # sbatch would take the next word for any other's value
            checked[name] = value
    return checked


def _as_word(name: str, value: str) -> str:
    return f"--{name}={value}" if value else f"--{name}"


def _grace_period(pod: Pod) -> int:
    seconds: int = pod.manifest["spec"].get("terminationGracePeriodSeconds", 0)
    return seconds


def _minutes_for_deadline(
    pod: Pod, chosen: Mapping[str, str], partitions: Sequence[PartitionRules]
) -> int | None:
    """Return the time limit that the pod's deadline calls for, or None to leave the limit alone.

    It includes the grace period, so that the pod fails with its deadline's own reason before the
    job is stopped for its limit.
    """
    if "time" not in chosen and not all(partitions):
        return None  # a plugin may choose the partition, so no limit is known to fit
    seconds = pod.manifest["spec"].get("activeDeadlineSeconds", math.inf)
    deadline: float = (seconds + _grace_period(pod)) / 60
    if deadline >= minutes_of(chosen.get("time", _NO_TIME_LIMIT)):
        return None
    longest = max(minutes_of(rules.get("max_time", _NO_TIME_LIMIT)) for rules in partitions)
    return math.ceil(min(deadline, longest))


def _overhead(need: Amounts, layout: TaskLayout, runtime: str, *, own_network: bool) -> int:
    """Return the bytes that vknode's own processes take on the pod's first node."""
    overhead = _RUNNER_MEMORY + need["containers"] * _MEMORY_BESIDE_A_CONTAINER[runtime]
    if layout != _ONE_TASK:
        overhead += _SRUN_MEMORY + layout.per_node * _MEMORY_BESIDE_A_TASK
    if own_network:
        overhead += _MEMORY_OF_A_NETWORK
    return overhead


def _memory(
    pod: Pod, layout: TaskLayout, overhead: int, partition: PartitionRules, cpus: int
) -> float | None:
    """Return the bytes to ask for, or None to have Slurm's default.

    A container that names no memory is owed what Slurm would give a job of its CPUs.
    """
    need = _need_of_pod(pod, layout)
    containers = (*pod.init_containers, *pod.containers)
    if pod.limits.get("memory") or all(map(_named_memory, containers)):
        return need["memory"] + overhead

    default_per_cpu = partition.get("memory_per_cpu", _MEBIBYTES_PER_CPU) * _MEBIBYTE
    default_per_node = partition.get("memory_per_node", 0) * _MEBIBYTE
    default = default_per_node or default_per_cpu * cpus
    if need["memory"] + overhead <= default / 2:  # more than the default might not fit on a node
        return None
    owed_per_cpu = min(default_per_cpu, default / cpus)
    return _need_of_pod(pod, layout, owed_per_cpu)["memory"] + overhead


def _need_of_pod(pod: Pod, layout: TaskLayout, memory_per_cpu: float = 0) -> Amounts:
    """Return the most cores, bytes, GPUs and containers that the pod's first node has at one time.

    A container that names no memory counts with `memory_per_cpu` for each of its CPUs.
    """

    def need_of(spec: Mapping[str, Any]) -> Amounts:
        need = _need_of_container(pod.container(spec["name"]), memory_per_cpu)
        copies = layout.per_node if spec["name"] == pod.containers[0].name else 1
        return Counter({name: amount * copies for name, amount in need.items()})

    limits_of_the_whole = Counter(
        cpu=math.ceil(pod.limits.get("cpu", 0)) * layout.per_node,
        memory=int(pod.limits.get("memory", 0)) * layout.per_node,
    )
    return peak_of(pod.manifest["spec"], need_of) | limits_of_the_whole


def _need_of_container(container: Container, memory_per_cpu: float) -> Amounts:
    cpu = container.requests.get("cpu") or container.limits.get("cpu", 0)
    amounts: Any = {  # a Counter works with fractions too, though its type does not say so
        "containers": 1,
        "cpu": cpu,
        "memory": _named_memory(container) or memory_per_cpu * _whole_cpus(cpu),
        "gpu": sum(count for name, count in container.limits.items() if name.endswith("/gpu")),
    }
    return Counter(amounts)


def _named_memory(container: Container) -> float:
    """Return a container's limit before its request, since Slurm kills a job that uses more."""
    return container.limits.get("memory") or container.requests.get("memory", 0)


def _whole_cpus(cores: float) -> int:
    exact = round(cores, 6)  # as floats, 0.1 + 0.2 + 2.7 may come to a little more than 3
    return max(1, math.ceil(exact))
