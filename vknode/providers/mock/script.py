"""What one attempt at one container does, given its behaviour. No I/O and no clock.

A behaviour has ranges and chances. A script has the values that were drawn from them for one
attempt. `container.py` plays it.
"""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vknode.contract.run import Run
from vknode.podspec.containers import ephemeral_containers_of, is_sidecar
from vknode.providers.mock.behaviour import PLAIN, Behaviour

KILLED = 137
"""This is the exit code of a process that SIGKILL has ended."""
_TASK_SECONDS = 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Script:
    """A script is all that a container will do. By default it is a server's, which never ends."""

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


_SERVER = Script()
_TASK = Script(duration=_TASK_SECONDS)


def script_of(
    run: Run,
    manifest: Mapping[str, Any],
    behaviour: Behaviour,
    seed: int,
    limits: Mapping[str, float],
) -> Script:
    """Return the script of a run. It is the same each time, even after a restart of the agent."""
    name = run.container
    if _named(name, ephemeral_containers_of(manifest)):
        return _SERVER

    container = _named(name, manifest["spec"]["containers"])
    if container:
        is_task = _is_task(manifest)
    else:
        container = _named(name, manifest["spec"].get("initContainers", ()))
        if not container:
            raise KeyError(name)
        is_task = not is_sidecar(container)
    usual = _TASK if is_task else _SERVER
    if behaviour is PLAIN:
        return usual

    metadata = manifest["metadata"]
    attempt = (metadata["namespace"], metadata["name"], name, run.attempt)
    script = _drawn(usual, behaviour, run.attempt, seed=f"{seed} {attempt}")
    return _with_usage(script, behaviour, limits)


def _named(name: str, containers: Iterable[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    for container in containers:
        if container["name"] == name:
            return container
    return None


def _is_task(manifest: Mapping[str, Any]) -> bool:
    """Say whether a pod is expected to end, because it is a Job's or because helm waits for it."""
    metadata = manifest["metadata"]
    if "helm.sh/hook" in metadata.get("annotations", {}):
        return bool(manifest["spec"].get("restartPolicy", "Always") != "Always")
    return any(owner["kind"] == "Job" for owner in metadata.get("ownerReferences", ()))


def _drawn(usual: Script, behaviour: Behaviour, attempt: int, *, seed: str) -> Script:
    """Return the usual script with the times and the outcome that are drawn for one attempt."""

    def draw(purpose: str, span: tuple[float, float]) -> float:
        # With a generator for each purpose, an edit of one key changes no other draw.
        return random.Random(f"{seed} {purpose}").uniform(*span)

    duration = draw("run", behaviour.run_for) if behaviour.run_for else usual.duration
    script = replace(
        usual,
        delay=draw("start", behaviour.start_delay),
        duration=duration,
        stop_delay=draw("stop", behaviour.stop_delay),
        log=behaviour.log,
        pull_error=behaviour.pull_error.strip(),
        failing_probes=behaviour.failing_probes,
    )
    if _fails(behaviour, attempt, chance=draw("failure", (0, 1))):
        return _with_failure(script, behaviour)
    return script


def _fails(behaviour: Behaviour, attempt: int, chance: float) -> bool:
    """Say whether an attempt fails. With a way to fail but no count or rate, every one does."""
    if behaviour.crashes is None and behaviour.failure_rate is None:
        return behaviour.oom_kill or behaviour.exit_code is not None
    crashes = behaviour.crashes or 0
    failure_rate = behaviour.failure_rate or 0
    return attempt < crashes or chance < failure_rate


def _with_failure(script: Script, behaviour: Behaviour) -> Script:
    if not behaviour.run_for:
        script = replace(script, duration=_TASK_SECONDS)
    if behaviour.oom_kill:
        return _out_of_memory(script)
    code = 1 if behaviour.exit_code is None else behaviour.exit_code
    return replace(script, exit_code=code)


def _with_usage(script: Script, behaviour: Behaviour, limits: Mapping[str, float]) -> Script:
    """Apply the limits as a real node does: CPU is throttled, and too much memory is fatal."""
    if behaviour.cpu is not None:
        script = replace(script, cores=min(behaviour.cpu, limits.get("cpu") or math.inf))
    if behaviour.memory is not None:
        limit = limits.get("memory") or math.inf
        script = replace(script, memory=int(min(behaviour.memory, limit)))
        if behaviour.memory > limit:
            script = replace(script, duration=min(script.duration, _TASK_SECONDS))
            return _out_of_memory(script)
    return script


def _out_of_memory(script: Script) -> Script:
    return replace(script, exit_code=KILLED, reason="OOMKilled")
