"""Whose turn it is among a pod's containers, as a pure function of their states and the time.

This has Kubernetes' order of starting (init containers and sidecars one by one, then the main
containers) and of stopping (the main containers, then the sidecars from the last).
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

from vknode.backend.rules.restarts import wants_restart
from vknode.contract.state import Ended, Present, Running
from vknode.podspec.containers import is_sidecar


class Role(Enum):
    """This is the kind of a container, which decides when it starts, restarts and stops."""

    INIT = auto()
    SIDECAR = auto()
    MAIN = auto()
    EPHEMERAL = auto()


def roles_of(spec: Mapping[str, Any]) -> list[Role]:
    """Return the role of each container of a pod's spec, in the order of `all_containers_of`."""
    roles = []
    for container in spec.get("initContainers", ()):
        roles.append(Role.SIDECAR if is_sidecar(container) else Role.INIT)
    roles += [Role.MAIN] * len(spec.get("containers", ()))
    roles += [Role.EPHEMERAL] * len(spec.get("ephemeralContainers", ()))
    return roles


class Observed(NamedTuple):
    """This is all that a decision needs to know about one container."""

    role: Role
    spec: Mapping[str, Any] = MappingProxyType({})
    state: Present | None = None
    """This is the state of its latest attempt, or None if it has had none."""
    not_before: float = 0
    """This is the end of its back-off."""
    holding: bool = False
    """If True, its postStart hook has yet to finish, which holds up the containers after it."""
    rerun: bool = False
    """If True, it was stopped in order to be started again, whatever its exit code."""
    outdated: bool = False
    """If True, its latest attempt was in an earlier sandbox."""

    @property
    def alive(self) -> bool:
        return self.state is not None and not isinstance(self.state, Ended)

    @property
    def succeeded(self) -> bool:
        """Say whether it has exited with 0, in the present sandbox."""
        return isinstance(self.state, Ended) and self.state.exit_code == 0 and not self.outdated


class Decision(NamedTuple):
    """This says what to do next. It names containers by their position."""

    start: Sequence[int] = ()
    stop: Sequence[int] = ()
    """These containers may be signalled now."""
    wake_at: float | None = None
    """This is when the next back-off ends."""
    over: bool = False
    """If True, nothing will start again. The pod has ended once there is also nothing to stop."""


def decide(containers: Sequence[Observed], policy: str, now: float, *, stopping: bool) -> Decision:
    """Decide for a pod with this restart policy, whose containers are in the order of its spec."""
    if stopping or _is_over(containers, policy):
        return Decision(stop=_next_to_stop(containers), over=True)
    ordered = [container for container in containers if container.role is not Role.EPHEMERAL]
    ephemeral_positions = range(len(ordered), len(containers))  # these wait for nothing
    start = []
    back_off_ends = []
    for position in (*_allowed_by_init_order(ordered), *ephemeral_positions):
        container = containers[position]
        if not needs_start(container, policy):
            continue
        if container.not_before <= now:
            start.append(position)
        else:
            back_off_ends.append(container.not_before)
    return Decision(start=start, wake_at=min(back_off_ends, default=None))


def needs_start(container: Observed, policy: str) -> bool:
    """Say whether a container is to have another attempt, now or later."""
    if not isinstance(container.state, Ended):
        return container.state is None
    if container.role is Role.SIDECAR or container.rerun:
        return True
    if container.role is Role.INIT and container.state.exit_code == 0:
        return container.outdated
    if container.role is Role.EPHEMERAL:
        return False
    return wants_restart(container.spec, policy, container.state.exit_code)


def _is_over(containers: Sequence[Observed], policy: str) -> bool:
    """Say whether every main container has ended for good, or an init container has failed so."""

    def is_finished(container: Observed) -> bool:
        return isinstance(container.state, Ended) and not needs_start(container, policy)

    mains = (container for container in containers if container.role is Role.MAIN)
    if all(map(is_finished, mains)):
        return True
    inits = (container for container in containers if container.role is Role.INIT)
    return any(is_finished(init) and not init.succeeded for init in inits)


def _allowed_by_init_order(containers: Sequence[Observed]) -> range:
    """Return the containers that the init order allows to start.

    The range shrinks only when the sandbox is replaced: a sidecar that crashes holds up no
    container that was already past it.
    """
    furthest = 0
    for position, container in enumerate(containers):
        if container.state and not container.outdated:
            furthest = position
    for position in range(furthest, len(containers)):
        if _holds_up_the_rest(containers[position]):
            return range(position + 1)
    return range(len(containers))


def _holds_up_the_rest(container: Observed) -> bool:
    if container.role is Role.INIT and not container.succeeded:
        return True
    has_started = isinstance(container.state, Running) and container.state.started
    if container.role is Role.SIDECAR and not has_started:
        return True
    return container.holding and not isinstance(container.state, Ended)


def _next_to_stop(containers: Sequence[Observed]) -> list[int]:
    """Return all live containers but the sidecars, or if there are none, the last sidecar."""
    alive = [position for position, container in enumerate(containers) if container.alive]
    others = [position for position in alive if containers[position].role is not Role.SIDECAR]
    return others or alive[-1:]
