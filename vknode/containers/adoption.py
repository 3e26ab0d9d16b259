"""Rebuilding a pod's containers, for a worker that is new to the pod. No I/O.

A worker stores nothing. It carries on from the pod's published status, and from the containers
that the runtime was found to have, which the status may not show yet. A new pod has neither.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from vknode.backend.published import ended_from, handle_from, time_from
from vknode.backend.rules.restarts import may_restart_all, streak_for_delay, streak_shown_in
from vknode.containers import transitions
from vknode.containers.decide import Role, roles_of
from vknode.containers.pod_containers import PodContainers
from vknode.containers.state import (
    GATES,
    Alive,
    ContainerState,
    Idle,
    Suspected,
    attempt_of,
    idle_of,
)
from vknode.contract.run import Run, parse_key
from vknode.contract.state import RESTARTING_ALL, Running
from vknode.kube.objects import container_statuses_of
from vknode.podspec.containers import all_containers_of
from vknode.system.clock import Now


def adopted(
    run: Run, found: Iterable[Run], settling_time: float, now: Now, *, probes: bool
) -> PodContainers:
    """Return the containers of the pod of `run`, given the runs that were `found` for it."""
    attempts = []
    for container in found:
        parts = parse_key(container.key)
        if parts and parts.container:
            position, attempt = parts.container
            attempts.append((position, attempt, container.handle))

    spec = (run.manifest or {}).get("spec", {})
    specs = all_containers_of(run.manifest)
    roles = roles_of(spec)
    for position, _, _ in attempts:
        while len(specs) <= position:  # an orphan has no manifest
            specs.append({"name": "", "image": ""})
            roles.append(Role.MAIN)
    containers = PodContainers(
        specs=specs,
        roles=roles,
        states=(),
        policy=spec.get("restartPolicy", "Always"),
        grace=float(spec.get("terminationGracePeriodSeconds", 0)),
        probes=probes,
    )

    published = container_statuses_of(run.manifest)
    states = []
    for position, container_spec in enumerate(specs):
        status = published.get(container_spec["name"], {})
        state = _restored(status, containers.checks(position), now)
        states.append(transitions.doubted(state, settling_time, now))
    for position, attempt, handle in attempts:
        states[position] = _suspected(states[position], attempt, handle)
    containers = replace(containers, states=states)
    if run.manifest and may_restart_all(run.manifest):
        containers = _awaiting_their_turn(containers, published)
    return containers.advanced(now)


def _awaiting_their_turn(containers: PodContainers, published: Mapping[str, Any]) -> PodContainers:
    """Carry on a restart of all containers: one that waits runs again, whatever its last end.

    While some are still being killed, the end that has caused the restart causes it again.
    """
    reasons = {}
    for name, status in published.items():
        if "waiting" in status["state"]:
            reasons[name] = status["state"]["waiting"].get("reason")
    if RESTARTING_ALL in reasons.values():
        return containers
    for position, state in enumerate(containers.states):
        is_waiting = containers.specs[position]["name"] in reasons
        if is_waiting and isinstance(state, Idle) and state.ended:
            containers = containers.with_state(position, replace(state, rerun=True))
            outdated = containers.outdated | {(position, state.attempt)}
            containers = replace(containers, outdated=outdated)
    return containers


def _restored(status: Mapping[str, Any], checks: frozenset[str], now: Now) -> ContainerState:
    """Carry on from a container's published status."""
    state = status.get("state", {})
    last_end = status.get("lastState", {}).get("terminated")
    attempt = status.get("restartCount", 0)
    running = state.get("running")
    end = state.get("terminated") or last_end
    if not (running or end):
        return Idle(attempt=attempt - 1)

    # While a container waits, its last state is that of the latest attempt, not the one before.
    has_previous = last_end and "waiting" not in state
    alive = Alive(
        attempt=attempt,
        report=Running(
            handle=handle_from(status),
            image_id=status.get("imageID", ""),
            started_at=time_from(running.get("startedAt")) if running else None,
        ),
        previous=ended_from(last_end) if has_previous else None,
        streak=min(attempt, _streak_before_latest(status)),
        image=status.get("image", ""),
        unmet=_unmet(status, checks),
    )
    if running:
        return alive
    return transitions.ended(alive, ended_from(end), now)


def _unmet(status: Mapping[str, Any], checks: frozenset[str]) -> frozenset[str]:
    """Return the gates that the published status does not show as passed."""
    if not status.get("started", True):
        return checks & GATES
    if not status.get("ready"):
        return checks & {"readinessProbe"}
    return frozenset()


def _streak_before_latest(status: Mapping[str, Any]) -> int:
    """Work out the streak, which is not stored, from the back-off that shows in the status."""
    state = status.get("state", {})
    if "waiting" in state:
        streak = streak_shown_in(state["waiting"].get("message", ""))
        return streak - 1 if streak else 0  # the caller counts the latest end again
    latest_attempt = state.get("running") or state["terminated"]
    earlier_attempt = status.get("lastState", {}).get("terminated", {})
    began = time_from(latest_attempt.get("startedAt"))
    ended_before = time_from(earlier_attempt.get("finishedAt"))
    if not (began and ended_before):
        return 1
    # Published times have lost their fractions, so the wait may seem a second shorter.
    return streak_for_delay((began - ended_before).total_seconds() + 1)


def _suspected(state: ContainerState, attempt: int, handle: str) -> ContainerState:
    """Take in that the runtime has this attempt, which the published status may not show yet."""
    if attempt <= attempt_of(state):
        return state
    before = replace(idle_of(state), attempt=attempt - 1, image="")
    return Suspected(before, attempt, handle)
