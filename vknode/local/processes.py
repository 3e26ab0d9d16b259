"""Child processes and a temporary directory that do not outlive us, even if we are killed."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vknode import trees
from vknode.errors import FatalError

# Each line of its input lists the live children. The input ends when this process exits or dies.
_CLEAN_UP_SCRIPT = """
while read -r line; do pids=$line; done
[ -z "$pids" ] || { kill -9 $pids; sleep 0.2; }
[ -n "$1" ] || exit
umount -l "$1"/state/pods/*/memory/*
exec "$2" -I -S "$3" "$1"
"""


class Processes:
    def __init__(self, kept: Path | None = None, lock: int | None = None) -> None:
        """A `kept` directory is not removed. Its `lock` stays open until the children are dead."""
        self.directory = kept or Path(tempfile.mkdtemp(prefix="vknode-"))
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        arguments = ("" if kept else str(self.directory), sys.executable, trees.__file__)
        # Sessions of their own keep a Ctrl-C at the terminal from reaching them before us.
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEAN_UP_SCRIPT, "vknode-cleaner", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=() if lock is None else (lock,),
            start_new_session=True,
        )

    def start(self, program: Path, arguments: Sequence[str]) -> None:
        with (self.directory / f"{program.name}.log").open("ab") as log:
            self._children[program.name] = subprocess.Popen(
                [program, *arguments],
                env={},  # ETCD_* and proxy variables would change what these programs do
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._send_pids()

    def kill(self, name: str) -> None:
        child = self._children.pop(name)
        child.kill()
        self._send_pids()
        child.wait()

    def check(self) -> None:
        """Raise if a child has exited."""
        for name, child in list(self._children.items()):
            if (code := child.poll()) is not None:
                self.kill(name)
                raise FatalError(f"{name} exited with {code}:\n{self.log_tail(name)}")

    def log_tail(self, name: str) -> str:
        log = (self.directory / f"{name}.log").read_text(errors="replace")
        return "\n".join(log.splitlines()[-5:])

    def close(self) -> None:
        for name in reversed(list(self._children)):
            self.kill(name)
        self._cleaner.communicate()

    def _send_pids(self) -> None:
        assert self._cleaner.stdin
        pids = " ".join(str(child.pid) for child in self._children.values())
        self._cleaner.stdin.write(f"{pids}\n".encode())
