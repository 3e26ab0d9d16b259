"""What to do next with a pod's containers: a pure function of their states and the time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from vknode.contract.restarts import is_sidecar, wants_restart
from vknode.contract.state import Ended, Present, Running


class Role(Enum):
    INIT = auto()
    SIDECAR = auto()
    MAIN = auto()
    EPHEMERAL = auto()


def roles_of(spec: Mapping[str, Any]) -> list[Role]:
    inits = [Role.SIDECAR if is_sidecar(c) else Role.INIT for c in spec.get("initContainers", ())]
    mains = [Role.MAIN] * len(spec.get("containers", ()))
    return inits + mains + [Role.EPHEMERAL] * len(spec.get("ephemeralContainers", ()))


@dataclass(frozen=True, kw_only=True, slots=True)
class Observed:
    role: Role
    spec: Mapping[str, Any] = field(default_factory=dict)
    state: Present | None = None
    """Of its latest attempt; None if it has had none."""
    not_before: float = 0
    """The end of its back-off."""
    holding: bool = False
    """Its postStart hook has yet to finish, which holds up the containers after it."""
    rerun: bool = False
    """It was stopped in order to be started again, whatever its exit code."""
    outdated: bool = False
    """Its latest attempt was in an earlier sandbox."""

    @property
    def alive(self) -> bool:
        return self.state is not None and not isinstance(self.state, Ended)

    @property
    def succeeded(self) -> bool:
        return isinstance(self.state, Ended) and self.state.exit_code == 0 and not self.outdated


@dataclass(frozen=True, kw_only=True, slots=True)
class Decision:
    """Containers are named by their position."""

    start: Sequence[int] = ()
    stop: Sequence[int] = ()
    """Those whose turn it is to be signalled."""
    wake_at: float | None = None
    over: bool = False
    """Nothing will start again. The pod has ended once there is also nothing to stop."""


def decide(containers: Sequence[Observed], policy: str, now: float, *, stopping: bool) -> Decision:
    """`containers` are in the order of the spec, init containers first."""
    if stopping or _is_over(containers, policy):
        return Decision(stop=_next_to_stop(containers), over=True)
    ordered = [container for container in containers if container.role is not Role.EPHEMERAL]
    reached = (*_reached(ordered), *range(len(ordered), len(containers)))
    due = [at for at in reached if needs_start(containers[at], policy)]
    later = [containers[at].not_before for at in due if containers[at].not_before > now]
    return Decision(
        start=[at for at in due if containers[at].not_before <= now],
        wake_at=min(later, default=None),
    )


def needs_start(container: Observed, policy: str) -> bool:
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
    def finished(container: Observed) -> bool:
        return isinstance(container.state, Ended) and not needs_start(container, policy)

    return all(
        finished(container) for container in containers if container.role is Role.MAIN
    ) or any(
        finished(container) and not container.succeeded
        for container in containers
        if container.role is Role.INIT
    )


def _reached(containers: Sequence[Observed]) -> range:
    """The containers whose turn has come. Only a new sandbox takes a turn back."""
    begun = (at for at, one in enumerate(containers) if one.state and not one.outdated)
    furthest = max(begun, default=0)
    for at in range(furthest, len(containers)):
        container = containers[at]
        started = isinstance(container.state, Running) and container.state.started
        if (
            (container.role is Role.INIT and not container.succeeded)
            or (container.role is Role.SIDECAR and not started)
            or (container.holding and not isinstance(container.state, Ended))
        ):
            return range(at + 1)
    return range(len(containers))


def _next_to_stop(containers: Sequence[Observed]) -> list[int]:
    """Everything but the sidecars at once, then those one by one from the last."""
    alive = [at for at, container in enumerate(containers) if container.alive]
    return [at for at in alive if containers[at].role is not Role.SIDECAR] or alive[-1:]
