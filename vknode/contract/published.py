"""Reading a container's published status back into a provider's terms."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from vknode.contract.state import Ended


def ended_from(terminated: Mapping[str, Any]) -> Ended:
    """Read the `terminated` part of a container's status."""
    return Ended(
        exit_code=terminated["exitCode"],
        reason=terminated.get("reason", ""),
        message=terminated.get("message", ""),
        handle=handle_from(terminated),
        started_at=time_from(terminated.get("startedAt")),
        finished_at=time_from(terminated.get("finishedAt")),
    )


def handle_from(status: Mapping[str, Any]) -> str:
    return str(status.get("containerID", "")).partition("://")[2]


def time_from(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None
