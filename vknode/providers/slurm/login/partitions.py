"""What the partitions offer, and the limits and defaults that their jobs get. This blocks.

The agent shows the capacity on its Node, and `options.py` fits each job to the rules.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TypeAlias

from vknode.providers.slurm.formats.calls import PartitionRules, PartitionSurvey
from vknode.providers.slurm.site.commands import Commands
from vknode.providers.slurm.site.failures import Failure

_TAKES_NO_JOBS = ("DRAIN", "INACTIVE")
_OUT_OF_SERVICE = re.compile(r"^(down|drain|fail|future|inval|maint|unk)|\*$")
"""This matches a node's state in sinfo, where a final `*` means that it does not respond."""
_NODE_COLUMNS = ("%R", "%N", "%T", "%c", "%m", "%G")
_GPUS_OF_A_NODE = re.compile(r"\bgpu(?::([^:,(]+))?:([0-9]+)")  # gpu:2 or gpu:a100:2
_GPUS_OF_A_PARTITION = re.compile(r"gres/gpu(?::([^=,]+))?=([0-9]+)")  # gres/gpu:a100=2
_AMD_MODEL = re.compile(r"amd|instinct|radeon|^(mi|gfx|rx)_?[0-9]", re.IGNORECASE)
_MEBIBYTES = {"M": 1, "G": 2**10, "T": 2**20, "P": 2**30}

_Fields: TypeAlias = Mapping[str, str]
"""These are the values that scontrol shows for a partition, or for the cluster, by name."""


class Partitions:
    """This asks Slurm about its partitions."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands

    def survey(self, wanted: Iterable[str]) -> PartitionSurvey:
        """Return the capacity of the wanted partitions, and the rules of all partitions.

        The empty name stands for the default partition. Where there is none, a plugin of the site
        may choose any.
        """
        known = self._list()
        defaults = [name for name, fields in known.items() if fields.get("Default") == "YES"]
        names = set(wanted)
        if "" in names:
            names.remove("")
            names.update(defaults or known)
        unknown = names - known.keys()
        if unknown:
            choices = ", ".join(known)
            raise Failure(
                f"Slurm has no partition {min(unknown)!r}: set `partition` to one of {choices}"
            )
        offered = {name: known[name] for name in names if _takes_jobs(known[name])}
        rules = {name: self._rules(fields) for name, fields in known.items()}
        if defaults:
            rules[""] = rules[defaults[0]]
        return {"capacity": self._capacity(offered), "rules": rules}

    @cached_property
    def _settings(self) -> _Fields:
        return self._commands.settings()

    def _list(self) -> dict[str, _Fields]:
        listed = self._commands.run("scontrol", "--all", "--oneliner", "show", "partition")
        partitions: dict[str, _Fields] = {}
        for line in listed.splitlines():
            fields = dict(re.findall(r"(\w+)=(\S*)", line))
            if "PartitionName" in fields:
                partitions[fields["PartitionName"]] = fields
        return partitions

    def _rules(self, partition: _Fields) -> PartitionRules:
        rules = _default_memory(partition) or _default_memory(self._settings)
        rules["max_time"] = partition.get("MaxTime", "UNLIMITED")
        return rules

    def _capacity(self, offered: Mapping[str, _Fields]) -> Counter[str]:
        """Add up the nodes in service or, where users may not see nodes, the partitions' totals."""
        if "nodes" not in self._settings.get("PrivateData", ""):
            return self._capacity_of_nodes(offered)
        # Partitions that have the very same nodes count once.
        by_nodes = {fields.get("Nodes"): fields for fields in offered.values()}
        return sum(map(_capacity_of_partition, by_nodes.values()), Counter())

    def _capacity_of_nodes(self, offered: Mapping[str, _Fields]) -> Counter[str]:
        columns = "|".join(_NODE_COLUMNS)
        listed = self._commands.run("sinfo", "--all", "--noheader", "--Node", f"-o{columns}")
        nodes = {}  # a node has a line for each of its partitions, and must count once
        for line in listed.splitlines():
            values = line.split("|")
            if len(values) != len(_NODE_COLUMNS):
                continue
            partition, node, state, cpus, mebibytes, resources = values
            if partition in offered and not _OUT_OF_SERVICE.search(state):
                gpus = _by_vendor(_GPUS_OF_A_NODE.findall(resources))
                nodes[node] = Counter(cpus=int(cpus), mebibytes=int(mebibytes)) + gpus
        return sum(nodes.values(), Counter())


def _takes_jobs(partition: _Fields) -> bool:
    return partition.get("State") not in _TAKES_NO_JOBS


def _default_memory(fields: _Fields) -> PartitionRules:
    """Return the rules for the memory of a job that asks for none. They are empty if unbounded."""
    rules = PartitionRules()
    per_cpu = _number_in(fields, "DefMemPerCPU")
    if per_cpu:
        rules["memory_per_cpu"] = per_cpu
    per_node = _number_in(fields, "DefMemPerNode")
    if per_node:
        rules["memory_per_node"] = per_node
    return rules


def _number_in(fields: _Fields, name: str) -> int:
    """Return a field's number, or 0 if it is missing or has a word such as UNLIMITED."""
    text = fields.get(name, "")
    return int(text) if text.isdigit() else 0


def _capacity_of_partition(partition: _Fields) -> Counter[str]:
    resources = partition.get("TRES", "")
    total = Counter(cpus=int(partition.get("TotalCPUs", 0)))
    memory = re.search(r"\bmem=([0-9.]+)([MGTP])", resources)
    if memory:
        amount, unit = memory.groups()
        total["mebibytes"] = int(float(amount) * _MEBIBYTES[unit])
    gpus = _GPUS_OF_A_PARTITION.findall(resources)
    by_model = [(model, count) for model, count in gpus if model]  # the others repeat their sum
    return total + _by_vendor(by_model or gpus)


def _by_vendor(gpus: Iterable[tuple[str, str]]) -> Counter[str]:
    """Count GPUs by the names of their resources. Slurm knows only the site's name of a model."""
    total = Counter[str]()
    for model, count in gpus:
        resource = "amd.com/gpu" if _AMD_MODEL.search(model) else "nvidia.com/gpu"
        total[resource] += int(count)
    return total
