"""A job's private directory on its compute node, for roots, `/tmp` and volumes. This blocks.

The runner holds a lock in it, and removes it at the end. If Slurm kills the runner first, the
user's next job on that node finds the lock free, and removes what is left. The file is called
`unlocked` until it is held, so that no other job finds the lock of a new directory free.
"""

import fcntl
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vknode.containers.volumes.pod_directory import PodDirectory
from vknode.system.trees import remove_tree


@contextmanager
def scratch_directory(configured: str | None) -> Iterator[Path]:
    """Make a new directory in `scratchDir`, or end the runner with the reason why it cannot."""
    wanted = configured or os.environ.get("TMPDIR") or "/tmp"
    base = Path(os.path.expandvars(wanted))
    prefix = f"vknode-job-{socket.gethostname()}."  # a lock may not be seen from another host
    try:
        if not base.is_absolute() or "$" in str(base):
            raise OSError(f"{base} is no absolute path, or has a variable that is not set")
        # No other job will use a base such as /scratch/$SLURM_JOB_ID, so this one removes it.
        is_for_this_job = not base.exists() and "SLURM_JOB" in (configured or "")
        base.mkdir(parents=True, exist_ok=True)
        path = Path(tempfile.mkdtemp(prefix=prefix, dir=base)).resolve()
    except OSError as error:
        sys.exit(f"set `scratchDir` to a directory that jobs can write to: {error}")
    with (path / "unlocked").open("w") as lock:
        try:
            with suppress(OSError):  # where there are no locks, it never counts as abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                (path / "unlocked").rename(path / "lock")
            for other in base.glob(f"{prefix}*"):
                _remove_if_abandoned(other)
            yield path
        finally:
            _remove(path)
            if is_for_this_job:
                with suppress(OSError):
                    base.rmdir()


def _remove_if_abandoned(path: Path) -> None:
    """Remove a scratch directory if it is this user's, and no runner holds its lock."""
    with suppress(OSError):
        if path.is_symlink() or path.stat().st_uid != os.geteuid():
            return
        with (path / "lock").open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path)


def _remove(path: Path) -> None:
    """Remove the Secrets first and the lock last, since the runner may be killed meanwhile."""
    for pod in path.glob("pods/*"):
        PodDirectory(pod, None).free_memory()
    remove_tree(path / "pods")
    remove_tree(path / "containers")
    remove_tree(path)
