"""Reading a container's published status back into a provider's terms.

A new agent learns from this what the last one knew, and `cluster` what its remote pods do.
"""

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
    """Read the handle from a `containerID`, which has the form `PROVIDER://HANDLE`."""
    _, _, handle = str(status.get("containerID", "")).partition("://")
    return handle


def time_from(text: str | None) -> datetime | None:
    """Read a time of the API, which may be missing."""
    return datetime.fromisoformat(text) if text else None
