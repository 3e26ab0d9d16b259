"""What a pod asks of Slurm in its annotations. This does no I/O.

We spell an option of sbatch as `slurm.vknode/OPTION`. Pods written for interLink work too, with
its `flags` and `flavor`. `options.py` decides which of a pod's wishes are granted.
"""

import shlex
from collections.abc import Iterator, Mapping
from typing import Literal

IMAGE_ROOT = "slurm-job.vk.io/image-root"
PER_NODE = "ntasks-per-node"
_PER_NODE_ALIAS = "tasks-per-node"
_OUR_PREFIX = "slurm.vknode/"
_INTERLINK_PREFIX = "slurm-job.vk.io/"
_FLAGS = "slurm-job.vk.io/flags"
_FLAVOR = "slurm-job.vk.io/flavor"
_INSTEAD = {
    "pre-exec": "put its commands in an init container, or in the provider's `setup`",
    "mpi-flags": "set slurm.vknode/nodes and tasks-per-node, or run mpirun in the command",
    "singularity-mounts": "mount a claim or a hostPath volume under `allowedHostPaths`",
    "singularity-options": "a limit of GPUs gives --nv or --rocm, and volumes give mounts",
}
"""This says what to do here in place of each of interLink's annotations that is refused."""
_LONG_NAMES = {
    "-A": "account",
    "-C": "constraint",
    "-G": "gpus",
    "-J": "job-name",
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
NEED_NO_VALUE = frozenset(
    {
        *("consolidate-segments", "contiguous", "exclusive", "hold", "ignore-pbs", "nice"),
        *("no-kill", "oom-kill-step", "overcommit", "oversubscribe", "propagate", "reboot"),
        *("resv-ports", "spread-job", "spread-segments", "stepmgr", "use-min-nodes", "verbose"),
    }
)
"""These options of sbatch take no value, or take one only after `=`."""


def wishes(annotations: Mapping[str, str]) -> dict[str, str]:
    """Return a pod's options of sbatch by name, and perhaps a `preset`. Raises ValueError.

    Where a pod uses both spellings, ours wins.
    """
    found = dict(_parse_flags(annotations.get(_FLAGS, "")))
    _refuse_unsupported(annotations)
    if _FLAVOR in annotations:
        found["preset"] = annotations[_FLAVOR].strip()
    ours = _ours(annotations)
    if network_wish(annotations):
        del ours["network"]
    return with_usual_names(found) | with_usual_names(ours)


def network_wish(annotations: Mapping[str, str]) -> Literal["pod", "host"] | None:
    """Return the network that a pod asks for. Any other value is for sbatch's own `--network`."""
    wish = _ours(annotations).get("network", "").lower()
    if wish == "pod":
        return "pod"
    if wish == "host":
        return "host"
    return None


def names_tasks_per_node(annotations: Mapping[str, str]) -> bool:
    """Say whether a pod has `slurm.vknode/tasks-per-node`, spelled just so."""
    return bool(_ours(annotations).get(_PER_NODE_ALIAS))


def usual_name(option: str) -> str:
    """Return the name by which vknode knows an option that has two."""
    return PER_NODE if option == _PER_NODE_ALIAS else option


def with_usual_names(options: Mapping[str, str]) -> dict[str, str]:
    return {usual_name(name): value for name, value in options.items()}


def _ours(annotations: Mapping[str, str]) -> dict[str, str]:
    """Return the values of the annotations that have our prefix, by what follows it."""
    return {
        key.removeprefix(_OUR_PREFIX).lower(): value.strip()
        for key, value in annotations.items()
        if key.startswith(_OUR_PREFIX)
    }


def _refuse_unsupported(annotations: Mapping[str, str]) -> None:
    """Raise ValueError for an annotation of interLink's that would be silently ignored."""
    for key, value in annotations.items():
        is_for_interlink = key.startswith(_INTERLINK_PREFIX) and value.strip()
        if is_for_interlink and key not in (_FLAGS, _FLAVOR, IMAGE_ROOT):
            instead = _INSTEAD.get(key.removeprefix(_INTERLINK_PREFIX), "remove it")
            raise ValueError(f"the annotation {key} is not carried out: {instead}")


def _parse_flags(text: str) -> Iterator[tuple[str, str]]:
    """Yield the long name and the value of each option in a text like `--a=1 --b 2 -c3 -d 4`."""
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise ValueError(f"{_FLAGS}: {error}") from None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.removeprefix("--").partition("=")
            if not equals and name not in NEED_NO_VALUE:
                value = next(words, "")
        elif word[:2] in _LONG_NAMES:
            name = _LONG_NAMES[word[:2]]
            value = word[2:] or next(words, "")
        else:
            raise ValueError(f"{_FLAGS} has {word!r}, which is no long option of sbatch")
        yield name, value
