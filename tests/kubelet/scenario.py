"""Declaring scenarios. Each module of `scenarios/` is a topic."""

import enum
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.kubelet.points import succeeded

ALL = ("docker", "process", "slurm")
LOCAL = ("docker", "process")
DOCKER = ("docker",)
MOCK = ("mock",)
"""The mock also gets the scenarios that `differences.py` lists, whatever they say here."""
KUBELET_ONLY = ()
OUTCOME = ("*/phase", "*/reason", "*.state", "*.log")

_declared = []


class Stage(enum.Enum):
    """The stages of a lab, in order."""

    BUSY = "with all the others"
    QUIET = "with few others, because it measures seconds"
    ALONE = "by itself, because it changes the node or uses up its capacity"


@dataclass(frozen=True)
class Scenario:
    name: str
    source: Path
    steps: Callable
    """Called with a `Trial`."""
    shows: tuple[str, ...]
    """Pieces of text that the kubelet's observation must hold, or the scenario proves nothing."""
    on: tuple[str, ...] = ALL
    stage: Stage = Stage.BUSY
    slow: bool = False
    """It waits for a back-off or a period, so it starts before the others."""
    prepare: Callable | None = None
    """Called before the lab starts, to fetch or build what the scenario needs."""
    racy: tuple[str, ...] = ()
    """Patterns of the facts that differ between two runs on the kubelet, and so are left out."""
    focus: tuple[str, ...] = ("*",)
    """Patterns of the facts to keep, where a deliberate difference would change all the others."""

    @property
    def id(self):
        return f"{self.source.stem}-{self.name}"


def scenario(*shows, **options):
    """Declares a function as a scenario."""

    def declare(steps):
        _declared.append(Scenario(steps.__name__, _topic(), steps, shows, **options))
        return steps

    return declare


def one_pod(name, *containers, shows, until=succeeded, given=(), **fields):
    """Declares a scenario that creates the objects `given` and one pod, and observes it once.

    `fields` are those of `Scenario`, the pod's `metadata`, and those of its spec.
    """
    options = {key: fields.pop(key) for key in list(fields) if key in Scenario.__annotations__}

    def steps(trial):
        trial.create(*given)
        trial.run(*containers, **fields)
        trial.observe(until)

    shows = (shows,) if isinstance(shows, str) else tuple(shows)
    _declared.append(Scenario(name, _topic(), steps, shows, **options))


def load_scenarios():
    for path in sorted(Path(__file__).with_name("scenarios").glob("*.py")):
        importlib.import_module(f"tests.kubelet.scenarios.{path.stem}")
    return list(_declared)


def _topic():
    """The file that called our caller."""
    return Path(inspect.currentframe().f_back.f_back.f_code.co_filename)
