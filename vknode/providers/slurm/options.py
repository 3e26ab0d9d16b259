"""The options of sbatch for a pod. No I/O."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from vknode import Container, Pod
from vknode.providers.slurm.config import SlurmConfig, minutes_of

_OURS, _INTERLINK_FLAGS = "slurm.vknode/", "slurm-job.vk.io/flags"
_SHORT = {
    "-A": "account",
    "-C": "constraint",
    "-G": "gpus",
    "-L": "licenses",
    "-N": "nodes",
    "-c": "cpus-per-task",
    "-n": "ntasks",
    "-p": "partition",
    "-q": "qos",
    "-t": "time",
    "-w": "nodelist",
    "-x": "exclude",
}
_WITHOUT_VALUE = ("contiguous", "exclusive", "hold", "overcommit", "oversubscribe", "spread-job")
_RUNNER_MEMORY = 64 * 2**20


def chosen_options(config: SlurmConfig, manifest: Mapping[str, Any]) -> dict[str, str]:
    """The defaults, the namespace's, the preset's and the pod's own. Raises ValueError."""
    metadata = manifest["metadata"]
    annotations = metadata.get("annotations", {})
    own = dict(_flags(annotations.get(_INTERLINK_FLAGS, "")))
    for key, value in annotations.items():
        if key.startswith(_OURS):
            own[key.removeprefix(_OURS).lower()] = value.strip()
    layers = [config, config.per_namespace.get(metadata["namespace"])]
    if preset := own.pop("preset", None):
        if preset not in config.presets:
            known = ", ".join(config.presets) or "none"
            raise ValueError(f"there is no preset {preset!r}; the presets are: {known}")
        layers.append(config.presets[preset])
    for name, value in own.items():
        if name not in config.allowed_options:
            raise ValueError(f"the sbatch option --{name} is not in `allowedOptions`")
        if not value.isprintable():
            raise ValueError(f"the value of --{name} has a control character")
    options = {k: v for layer in filter(None, layers) for k, v in layer.by_option().items()} | own
    limit = minutes_of(options.get("time", "0"))
    if (deadline := manifest["spec"].get("activeDeadlineSeconds", math.inf) / 60) < limit:
        options["time"] = str(math.ceil(deadline))
    return options


def sbatch_arguments(config: SlurmConfig, pod: Pod) -> list[str]:
    """Each is one word, so that no value can be read as an option."""
    need, chosen = _peak(pod), chosen_options(config, pod.manifest)
    options = {"nodes": "1", "ntasks": "1", "comment": f"{pod.namespace}/{pod.name}"}
    options["cpus-per-task"] = str(max(1, math.ceil(round(need["cpu"], 6))))
    if need["memory"] and not any(name.startswith("mem-per-") for name in chosen):
        options["mem"] = f"{math.ceil((need['memory'] + _RUNNER_MEMORY) / 2**20)}M"
    if need["gpu"] and not any(name.startswith("gpus") for name in chosen):
        options["gres"] = f"gpu:{int(need['gpu'])}"
    return [
        f"--{name}" if name in _WITHOUT_VALUE and not value else f"--{name}={value}"
        for name, value in (options | chosen).items()
    ]


def _peak(pod: Pod) -> Counter[str]:
    """The most that the pod's containers need at any one time."""
    sidecars, peak = Counter[str](), Counter[str]()
    for container in pod.init_containers:
        peak |= sidecars + _need(container)
        if container.manifest.get("restartPolicy") == "Always":
            sidecars += _need(container)
    peak |= sum(map(_need, pod.containers), sidecars)
    peak |= Counter(
        cpu=math.ceil(pod.limits.get("cpu", 0)), memory=int(pod.limits.get("memory", 0))
    )
    return peak


def _need(container: Container) -> Counter[str]:
    """Slurm kills a job that exceeds its memory, so there the limit counts."""
    requests, limits = container.requests, container.limits
    amounts: Any = {
        "cpu": requests.get("cpu") or limits.get("cpu", 0),
        "memory": limits.get("memory") or requests.get("memory", 0),
        "gpu": sum(count for name, count in limits.items() if name.endswith("/gpu")),
    }
    return Counter(amounts)


def _flags(text: str) -> Iterator[tuple[str, str]]:
    """Options as they would be typed: `--a=1 --b 2 -c3 -d 4`."""
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise ValueError(f"{_INTERLINK_FLAGS}: {error}") from None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            yield name, value if equals or name in _WITHOUT_VALUE else next(words, "")
        elif word[:2] in _SHORT:
            yield _SHORT[word[:2]], word[2:] or next(words, "")
        else:
            raise ValueError(f"{_INTERLINK_FLAGS} has {word!r}, which is no long option of sbatch")
