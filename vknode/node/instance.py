"""This module makes sure that two agents which run at the same time never count as one instance.

An instance's agents take over from each other with no wait; see `lease/handover.py`. On one host, a
lock in the state directory shows that the agent before is really gone, and not only paused.
"""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import structlog

log = structlog.get_logger()


@contextmanager
def exclusive_instance(instance: str, state_dir: Path) -> Iterator[str]:
    """Yield `instance` itself, or the first of its numbered variants that no live agent has.

    If no lock can be taken, this yields a name that no other agent has had.
    """
    with ExitStack() as open_files:
        try:
            number = _lock_first_free(state_dir, open_files)
        except OSError as error:
            hint = "after a crash, pods wait for a whole lease duration; see --state-dir"
            log.info("instance.not_locked", error=str(error), hint=hint)
            yield uuid.uuid4().hex
        else:
            yield f"{instance}-{number}" if number else instance


def _lock_first_free(state_dir: Path, open_files: ExitStack) -> int:
    """Return the number of the first free lock, which is ours until `open_files` is closed."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    number = 0
    while True:
        lock = os.open(state_dir / f"agent-{number}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        open_files.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            number += 1
        else:
            return number
