"""`vknode dev --detach` and `--stop`, for a cluster that runs in the background.

`--detach` runs the same command again in a session of its own. That one shares our output until its
nodes are Ready, so a failure shows as usual. It then turns to a log file, and tells us by a pipe.

Every `vknode dev` on a `--cluster-dir` holds a lock on `dev.pid` there, which has its process id.
So `--stop` can tell a live id from one that a crash has left, and signals no other process.
"""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from vknode.dev.control_plane.cluster_directory import ClusterDirectory
from vknode.dev.control_plane.processes import OWN_LOG
from vknode.errors import FatalError

_READY_PIPE = "_VKNODE_DEV_READY_PIPE"
_PID_FILE = "dev.pid"
_STOP_TIMEOUT = 60
_WAIT_FOR_PID = 30
_POLL_INTERVAL = 0.05


def start_detached(flags: Sequence[str]) -> int:
    """Start `vknode dev` with these flags, and return 0 once it is ready, or else its exit code."""
    reader, writer = os.pipe()
    child = subprocess.Popen(
        # With -P, no module in the user's working directory is imported by mistake.
        [sys.executable, "-P", "-m", "vknode", "dev", *flags],
        stdin=subprocess.DEVNULL,
        env=os.environ | {_READY_PIPE: str(writer)},
        pass_fds=[writer],
        start_new_session=True,
    )
    os.close(writer)
    try:
        if os.read(reader, 1):
            return 0
    except BaseException:  # we have had a signal, and nobody would know of the cluster
        child.terminate()
        raise
    code = child.wait()
    return code if code > 0 else 1


def take_ready_pipe() -> int | None:
    """Return the pipe to the command that waits for us, if we are the detached one."""
    descriptor = os.environ.pop(_READY_PIPE, None)
    return int(descriptor) if descriptor else None


def go_into_background(ready_pipe: int, directory: Path) -> None:
    """Write all further output to the log in the cluster's directory, and say that we are ready."""
    try:
        with (directory / OWN_LOG).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        os.write(ready_pipe, b"\n")
    except OSError as error:
        raise FatalError(f"cannot detach: {error}") from error
    os.close(ready_pipe)


def hold_pid_file(directory: Path) -> None:
    """Lock the file with our process id until we exit. The directory's own lock must be held."""
    try:
        descriptor = os.open(directory / _PID_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        os.write(descriptor, f"{os.getpid()}\n".encode())
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        raise FatalError(f"cannot write {directory / _PID_FILE}: {error.strerror}") from error


def stop_cluster(directory: Path) -> None:
    """Stop the `vknode dev` that uses a directory, if one does, and return once it is gone."""
    kept = ClusterDirectory(directory)
    if not kept.read():
        print(f"There is no cluster in {kept.path}", file=sys.stderr)
        return
    # A cluster that is starting has its directory a few seconds before it has written its id.
    deadline = time.monotonic() + _WAIT_FOR_PID
    while True:
        _stop_process(kept.path)
        try:
            os.close(kept.lock())
            return
        except FatalError:
            time.sleep(_POLL_INTERVAL)
            if time.monotonic() > deadline:  # it is in use all the same, as by a test
                raise


def _stop_process(directory: Path) -> None:
    with suppress(FileNotFoundError), (directory / _PID_FILE).open("rb") as file:
        if _is_locked(file):
            with suppress(ProcessLookupError):
                os.kill(int(file.read()), signal.SIGTERM)
            _wait_for_release(file, directory)


def _wait_for_release(file: BinaryIO, directory: Path) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT
    while _is_locked(file):
        if time.monotonic() > deadline:
            raise FatalError(f"the cluster in {directory} still runs after {_STOP_TIMEOUT}s")
        time.sleep(_POLL_INTERVAL)


def _is_locked(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
