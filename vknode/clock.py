"""The wall clock, in one place so that it can follow virtual time."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)
