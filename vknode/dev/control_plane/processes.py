"""Child processes that do not outlive us, even if we are killed, and their logs.

A process that gets SIGKILL cannot clean up, so a small shell script does that: the cleaner. We hold
a pipe to it, and write the ids of the live children there whenever they change. The pipe ends when
we close it or die. The cleaner then kills the children that it last heard of, and removes a
temporary directory. `plane.py` says which programs run.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vknode.errors import FatalError
from vknode.system import trees

OWN_LOG = "vknode.log"
"""A detached `vknode dev` writes its own output to this file, beside the logs of its children."""

# $1 is the directory to remove. $2 is Python, and $3 is a script that removes a tree.
# Volumes in memory that the agent has mounted there are unmounted first.
_CLEANER_SCRIPT = """
while read -r line; do pids=$line; done
[ -z "$pids" ] || { kill -9 $pids; sleep 0.2; }
umount -l "$1"/state/pods/*/memory/*
exec "$2" -I -S "$3" "$1"
"""
_LOG_LIMIT = 10 * 2**20
_LINES_IN_TAIL = 5
_ROOM_FOR_ETCD = 130 * 2**20  # it reserves two files of 64 MB


class Processes:
    """This runs programs as children. Each goes by its file's name, and logs to `NAME.log`.

    The children and the cleaner have sessions of their own, which keeps a Ctrl-C at the terminal
    from reaching them before us.
    """

    def __init__(self, directory: Path, temporary: Path, *, lock: int | None = None) -> None:
        """Start the cleaner. It holds the descriptor `lock` until it has removed `temporary`."""
        self._directory = directory
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        script_arguments = [str(temporary), sys.executable, trees.__file__]
        inherited = [] if lock is None else [lock]
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER_SCRIPT, "vknode-cleaner", *script_arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=inherited,
            start_new_session=True,
        )

    def start(self, program: Path, arguments: Sequence[str]) -> None:
        """Start a program, and return without waiting for it to be ready."""
        with self._log_path(program.name).open("ab") as log:
            self._children[program.name] = subprocess.Popen(
                [program, *arguments],
                env={},  # ETCD_* and proxy variables would change what these programs do
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._tell_cleaner()

    def kill(self, name: str) -> None:
        """Kill a child, and return once it is gone."""
        child = self._children.pop(name)
        child.kill()
        self._tell_cleaner()  # before the wait, after which another process may get the id
        child.wait()

    def check(self) -> None:
        """Raise FatalError if a child has exited, and keep the logs within their bound."""
        for name, child in list(self._children.items()):
            code = child.poll()
            if code is not None:
                self.kill(name)
                cause = self.log_tail(name) + _note_on_room(self._directory)
                raise FatalError(f"{name} exited with {code}:\n{cause}")
            _rotate(self._log_path(name))
        _rotate(self._directory / OWN_LOG)

    def log_tail(self, name: str) -> str:
        """Return the last few lines that a program has logged."""
        lines = self._log_path(name).read_text(errors="replace").splitlines()
        return "\n".join(lines[-_LINES_IN_TAIL:])

    def close(self) -> None:
        """Kill the children, the youngest first, and wait for the cleaner to finish."""
        for name in reversed(list(self._children)):
            self.kill(name)
        self._cleaner.communicate()

    def _log_path(self, name: str) -> Path:
        return self._directory / f"{name}.log"

    def _tell_cleaner(self) -> None:
        assert self._cleaner.stdin
        pids = " ".join(str(child.pid) for child in self._children.values())
        self._cleaner.stdin.write(f"{pids}\n".encode())


def _note_on_room(directory: Path) -> str:
    """Return a line that says if the disk is too full for etcd. A log may have had no room."""
    free = shutil.disk_usage(directory).free
    if free >= _ROOM_FOR_ETCD:
        return ""
    return f"\nThe disk of {directory} has only {free // 2**20} MiB free, and etcd needs 130 MiB"


def _rotate(log: Path) -> None:
    """If a log is above the limit, move its end to `NAME.1` and empty it.

    The program holds the file open, and may outlive us by a moment. So it writes to no pipe of
    ours, and the file is emptied in place. A line that it writes during the copy is lost.
    """
    with suppress(FileNotFoundError), log.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        if size <= _LOG_LIMIT:
            return
        file.seek(-_LOG_LIMIT, os.SEEK_END)
        end = file.read()
        file.truncate(0)
        with suppress(OSError):  # a full disk is no reason to stop the cluster
            log.with_name(f"{log.name}.1").write_bytes(end)
