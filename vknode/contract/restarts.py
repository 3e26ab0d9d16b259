"""Kubernetes' rules for restarting, for whole pods and for single containers alike."""

from collections.abc import Mapping
from typing import Any

from vknode.contract.state import Ended, Gone, Lost

_BACKOFF_RESET = 600


def wants_restart(policy: str, *, succeeded: bool) -> bool:
    return policy == "Always" or (policy == "OnFailure" and not succeeded)


def next_streak(streak: int, ended: Ended) -> int:
    """The number of ends in a row, this one included. Ten minutes of running start it anew."""
    if not (ended.started_at and ended.finished_at):
        return streak + 1
    ran = ended.finished_at.timestamp() - ended.started_at.timestamp()
    return 1 if ran >= _BACKOFF_RESET else streak + 1


def restart_delay(streak: int) -> int:
    """0, 10, 20 … 300 seconds."""
    return 0 if streak < 2 else min(10 << min(streak - 2, 5), 300)


def lost(gone: Gone) -> Lost:
    return Lost(message=gone.message or "the provider has no trace of it")


def is_sidecar(init_container: Mapping[str, Any]) -> bool:
    return init_container.get("restartPolicy") == "Always"
