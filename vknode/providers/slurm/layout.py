"""How many times a pod's main container runs, and on how many nodes. This does no I/O.

A pod with several tasks has a `TaskLayout`, which `options.py` turns into options of sbatch, and
`job/step.py` carries out. A job that names `ntasks` may have none: its command runs once, and
starts the tasks by itself.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vknode.providers.slurm.annotations import PER_NODE, names_tasks_per_node

_MOST_NODES = 4096
_MOST_PER_NODE = 512
"""This is Slurm's default for `MaxTasksPerNode`."""
_COUNT = re.compile("[0-9]{1,9}")
_MPI_PLUGIN = re.compile("none|pmi2|pmix(_v[0-9])?|cray_shasta")
_UNSUITABLE = {
    "batch": "rank 0 must be on the node that runs the batch script",
    "ntasks-per-gpu": "set tasks-per-node, and give the container its own GPUs as a limit",
}
"""A pod with several tasks cannot have these options of sbatch, for these reasons."""


@dataclass(frozen=True)
class TaskLayout:
    """This says how a pod's tasks are spread. An empty `mpi` stands for the site's default."""

    nodes: int
    per_node: int
    mpi: str


def layout_of(
    options: Mapping[str, str], manifest: Mapping[str, Any], runtime: str
) -> TaskLayout | None:
    """Return the layout for a pod's options, or None if its main containers run once.

    Raise ValueError if the options, or the pod, cannot work.
    """
    mpi = options.get("mpi", "").lower()
    if mpi and not _MPI_PLUGIN.fullmatch(mpi):
        raise ValueError(f"mpi must be pmix, pmi2, cray_shasta or none, not {mpi!r}")
    if _starts_its_own_tasks(options, manifest, runtime):
        return None

    nodes = _count("nodes", options.get("nodes", "1"), _MOST_NODES)
    per_node = _tasks_per_node(options, nodes)
    if nodes * per_node == 1:
        return None
    for name, reason in _UNSUITABLE.items():
        if name in options:
            raise ValueError(f"a pod with several tasks cannot have --{name}: {reason}")
    _check_containers(manifest)
    return TaskLayout(nodes, per_node, mpi)


def _starts_its_own_tasks(
    options: Mapping[str, str], manifest: Mapping[str, Any], runtime: str
) -> bool:
    """Say whether the job's tasks are left to an `srun` or `mpirun` in the pod's command.

    From inside an image, those cannot reach another node.
    """
    annotations = manifest["metadata"].get("annotations", {})
    if "ntasks" not in options or names_tasks_per_node(annotations):
        return False
    if options.get("nodes", "1") == "1":
        return True
    return runtime == "none" and options["ntasks"] != "1"


def _tasks_per_node(options: Mapping[str, str], nodes: int) -> int:
    per_node = _count("tasks-per-node", options.get(PER_NODE, "1"), _MOST_PER_NODE)
    if "ntasks" not in options:
        return per_node
    total = _count("ntasks", options["ntasks"], nodes * _MOST_PER_NODE)
    if PER_NODE not in options:
        per_node = total // nodes
    if total != nodes * per_node:
        raise ValueError(
            f"--ntasks={total} is not nodes times tasks-per-node: set only those two,"
            " since each node runs the same number of tasks"
        )
    return per_node


def _count(name: str, text: str, most: int) -> int:
    if not _COUNT.fullmatch(text) or not 1 <= int(text) <= most:
        raise ValueError(f"{name} must be one whole number from 1 to {most}, not {text!r}")
    return int(text)


def _check_containers(manifest: Mapping[str, Any]) -> None:
    main, *others = manifest["spec"]["containers"]
    if others:
        raise ValueError(
            "a pod with several tasks has one main container: move the others to"
            " initContainers, with `restartPolicy: Always`, to run them on the first node"
        )
    if main.get("stdin") or main.get("tty"):
        raise ValueError("the tasks of a pod have no stdin or tty: use `kubectl exec -it`")
