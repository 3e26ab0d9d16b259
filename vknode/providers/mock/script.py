"""What one attempt at one container does, from its pod's behaviour. No I/O and no clock."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vknode.contract.run import Run
from vknode.providers.mock.behaviour import PLAIN, Behaviour
from vknode.values import parse_quantity

KILLED = 137
_TASK_SECONDS = 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Script:
    """The defaults are a server's."""

    delay: float = 0
    duration: float = math.inf
    stop_delay: float = 0
    exit_code: int = 0
    reason: str = ""
    cores: float = 0.01
    memory: int = 16 * 2**20
    log: str | None = None
    pull_error: str = ""
    failing_probes: frozenset[str] = frozenset()


_SERVER, _TASK = Script(), Script(duration=_TASK_SECONDS)


def script_of(run: Run, pod: Mapping[str, Any], behaviour: Behaviour, seed: int) -> Script:
    inits = {spec["name"]: spec for spec in pod["spec"].get("initContainers", ())}
    mains = {spec["name"]: spec for spec in pod["spec"]["containers"]}
    if any(spec["name"] == run.container for spec in pod["spec"].get("ephemeralContainers", ())):
        return _SERVER
    spec = (inits | mains)[run.container]
    ends = not spec.get("restartPolicy") if run.container in inits else _is_task(pod)
    usual = _TASK if ends else _SERVER
    if behaviour is PLAIN or run.container not in (behaviour.containers or mains):
        return usual

    def draw(purpose: str, span: tuple[float, float] = (0, 1)) -> float:
        """The same in every run and after every restart of the agent."""
        who = pod["metadata"]["namespace"], pod["metadata"]["name"], run.container, run.attempt
        return random.Random(f"{seed} {who} {purpose}").uniform(*span)

    script = replace(
        usual,
        delay=draw("start", behaviour.start_delay),
        duration=draw("run", behaviour.run_for) if behaviour.run_for else usual.duration,
        stop_delay=draw("stop", behaviour.stop_delay),
        log=behaviour.log,
        pull_error=behaviour.pull_error.strip(),
        failing_probes=behaviour.failing_probes,
    )
    if _fails(behaviour, run.attempt, draw("failure")):
        script = script if behaviour.run_for else replace(script, duration=_TASK_SECONDS)
        code = 1 if behaviour.exit_code is None else behaviour.exit_code
        script = _out_of_memory(script) if behaviour.oom_kill else replace(script, exit_code=code)
    return _with_usage(script, behaviour, spec.get("resources", {}).get("limits", {}))


def _is_task(pod: Mapping[str, Any]) -> bool:
    """A Job's pod, or one that helm waits for."""
    metadata = pod["metadata"]
    if "helm.sh/hook" in metadata.get("annotations", {}):
        return bool(pod["spec"].get("restartPolicy", "Always") != "Always")
    return any(owner["kind"] == "Job" for owner in metadata.get("ownerReferences", ()))


def _fails(behaviour: Behaviour, attempt: int, chance: float) -> bool:
    if behaviour.crashes is None and behaviour.failure_rate is None:
        return behaviour.oom_kill or behaviour.exit_code is not None
    return attempt < (behaviour.crashes or 0) or chance < (behaviour.failure_rate or 0)


def _with_usage(script: Script, behaviour: Behaviour, limits: Mapping[str, str]) -> Script:
    """Limits act as on a real node: CPU is throttled, and too much memory is fatal."""

    def limit(resource: str) -> float:
        return float(parse_quantity(limits.get(resource, "0"))) or math.inf

    if behaviour.cpu is not None:
        script = replace(script, cores=min(behaviour.cpu, limit("cpu")))
    if behaviour.memory is not None:
        script = replace(script, memory=int(min(behaviour.memory, limit("memory"))))
        if behaviour.memory > limit("memory"):
            return _out_of_memory(replace(script, duration=min(script.duration, _TASK_SECONDS)))
    return script


def _out_of_memory(script: Script) -> Script:
    return replace(script, exit_code=KILLED, reason="OOMKilled")
