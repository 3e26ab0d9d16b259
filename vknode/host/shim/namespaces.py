"""A container's namespaces, as its shim makes and enters them.

bubblewrap makes them once, around a shell that only waits: the holder. The shim then starts the
container's command and each exec inside them by itself. So all of these see the same files and
processes, and no program but a pod's own ever gets the pod's variables. In a sandbox the holder is
process 1. It ends when the shim does, and the kernel then kills the rest.

Without root, bubblewrap makes two user namespaces: the `owner` of the other namespaces, which the
shim joins, and inside it the `user` one in which commands run.

The config comes from `host/sandbox.py`, or from `host/shim_config.py` where there is no sandbox.
`layout.py` takes the next step with a sandbox's files.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vknode.host.shim import layout, linux, seccomp
from vknode.host.shim.processes import process_directories

SHARED = "namespaces"
"""This directory has the links by which a pod's other containers find a sandbox's namespaces."""
# The holder says that it runs, and reaps orphans until its input ends. It starts no other program.
_HOLDER = ("/bin/sh", "-c", "echo >&0; until (read -r line; exit 0); do :; done")
_MESSAGE_LIMIT = 4096
# These requests of ioctl are missing from Python.
_NS_GET_USERNS = 0xB701
_TIOCGPTPEER = 0x5441
_TIOCSPTLCK = 0x40045431
_UNLOCKED = struct.pack("i", 0)

_Descriptors = dict[str, int]
"""These are open namespaces, by their names in `/proc/PID/ns`, and with `owner` as one more."""


class Namespaces:
    """These are the namespaces of one container.

    Making them moves the shim into all but the mount namespace, and may raise OSError.
    """

    def __init__(self, config: Mapping[str, Any], cwd: str) -> None:
        self.is_sandbox = "layout" in config
        self.joins_processes = bool(config.get("join_processes"))
        self.filter = b""
        if config.get("filter"):
            self.filter = seccomp.program(user_namespaces=config["filter"]["user_namespaces"])

        joined: _Descriptors = {}
        if config.get("join"):
            joined = _join_neighbour(config["join"])
        holder = self._start_holder(config["bubblewrap"], joined)
        self._descriptors = _open_namespaces_of(holder)
        if joined:
            self._descriptors["user"] = joined["user"]
        self._terminals = os.open(holder / "root/dev/pts", os.O_PATH)

        _enter_if_other(self._descriptors["owner"], "user")
        for name in ("uts", "ipc", "pid"):
            _enter_if_other(self._descriptors[name], name)

        if self.is_sandbox:
            self._do_inside(lambda: layout.finish(config["layout"], cwd))
            self._share()
        elif config["makes_cwd"]:
            self._do_inside(lambda: Path(cwd).mkdir(parents=True, exist_ok=True))

        # Our descriptors keep the namespaces, and only a PID namespace needs a process to last.
        if not config.get("is_process_1"):
            self._holder_input.close()
            self._bubblewrap.wait()

    def enter(self) -> None:
        """Move a new child of the shim into the remaining namespaces."""
        linux.prctl(linux.PR_SET_DUMPABLE, 0)  # the pod's processes can see this one already
        linux.setns(self._descriptors["mnt"])
        if not os.path.sameopenfile(self._descriptors["user"], self._descriptors["owner"]):
            linux.setns(self._descriptors["user"])

    def open_terminal(self) -> tuple[int, int]:
        """Return the two ends of a new terminal that has a name in the container's `/dev`."""
        flags = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC
        master = os.open("ptmx", flags, dir_fd=self._terminals)
        fcntl.ioctl(master, _TIOCSPTLCK, _UNLOCKED)
        slave = fcntl.ioctl(master, _TIOCGPTPEER, flags)
        return master, slave

    def processes(self) -> list[int]:
        """Return the processes that have the container's mounts, whoever their parents are."""
        ours = os.fstat(self._descriptors["mnt"])
        found = []
        for process in process_directories():
            with suppress(OSError):
                theirs = (process / "ns/mnt").stat()
                if os.path.samestat(theirs, ours):
                    found.append(int(process.name))
        return found

    def outputs(self) -> list[int]:
        """Return the pipes behind `/proc/1/fd/1` and `/proc/1/fd/2`, to which hooks often write."""
        pipes = (self._bubblewrap.stdout, self._bubblewrap.stderr)
        return [pipe.fileno() for pipe in pipes if pipe]

    def _start_holder(self, command: list[str], joined: _Descriptors) -> Path:
        """Have bubblewrap start the holder, and return its directory in /proc once it runs."""
        self._holder_input, their_input = socket.socketpair()
        info_reader, info_writer = os.pipe()
        passed = {"--info-fd": info_writer}
        if self.joins_processes:
            passed["--pidns"] = joined["pid"]
        if self.filter:  # a pod could make the holder act for it
            passed["--seccomp"] = _pipe_holding(self.filter)
        options = []
        for option, descriptor in passed.items():
            options += [option, str(descriptor)]

        program, *arguments = command
        with their_input:
            self._bubblewrap = subprocess.Popen(
                [program, *options, *arguments, "--", *_HOLDER],
                stdin=their_input.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={},
                cwd="/",
                pass_fds=list(passed.values()),
                start_new_session=True,
            )
        os.close(info_writer)

        greeting = self._holder_input.recv(1)
        if not greeting:
            _, complaint = self._bubblewrap.communicate()
            raise OSError(complaint.decode(errors="replace").strip() or "bubblewrap has failed")
        with os.fdopen(info_reader, "rb", buffering=0) as file:
            info = json.loads(file.read(_MESSAGE_LIMIT))  # it was written before the holder ran
        return Path("/proc", str(info["child-pid"]))

    def _do_inside(self, work: Callable[[], None]) -> None:
        """Do some work in a child that has the container's mounts, and the right to change them."""
        problem_reader, problem_writer = os.pipe()
        child = os.fork()
        if not child:
            try:
                linux.setns(self._descriptors["mnt"])
                work()
                os._exit(0)
            except Exception as error:
                problem = str(error).encode(errors="replace")
                os.write(problem_writer, problem[:_MESSAGE_LIMIT])
            finally:
                os._exit(1)  # the child must never return into the shim's code

        os.close(problem_writer)
        _, wait_status = os.waitpid(child, 0)
        with os.fdopen(problem_reader, errors="replace") as file:
            if wait_status:
                raise OSError(file.read() or "the container's files could not be set up")

    def _share(self) -> None:
        """Link to our open namespaces, so that a neighbour can join them while the shim lives."""
        Path(SHARED).mkdir()
        for name, descriptor in self._descriptors.items():
            Path(SHARED, name).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")


def _join_neighbour(directory: str) -> _Descriptors:
    """Open what another container of the pod shares, and enter its owner and IPC namespaces."""
    names = ("owner", "user", "ipc", "pid")
    descriptors = {name: os.open(Path(directory, SHARED, name), os.O_RDONLY) for name in names}
    _enter_if_other(descriptors["owner"], "user")
    _enter_if_other(descriptors["ipc"], "ipc")
    return descriptors


def _open_namespaces_of(process: Path) -> _Descriptors:
    names = ("mnt", "uts", "ipc", "pid", "user")
    descriptors = {name: os.open(process / "ns" / name, os.O_RDONLY) for name in names}
    descriptors["owner"] = fcntl.ioctl(descriptors["mnt"], _NS_GET_USERNS)
    return descriptors


def _enter_if_other(namespace: int, name: str) -> None:
    """Enter a namespace unless we are in it already, in which case the kernel may refuse."""
    wanted = os.fstat(namespace)
    current = Path("/proc/self/ns", name).stat()
    if not os.path.samestat(wanted, current):
        linux.setns(namespace)


def _pipe_holding(data: bytes) -> int:
    """Return a descriptor from which a few bytes can be read."""
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    return reader
