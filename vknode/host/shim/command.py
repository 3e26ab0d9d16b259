"""How a shim starts one command of its container: the main one, an exec, a probe or a hook.

Every command is a child of the shim, and confines itself between fork and exec. So all of them get
the same memory limit (`memory.py`), namespaces (`namespaces.py`), user, Linux capabilities and
filter of system calls (`seccomp.py`). `host/shim_config.py` writes the config that is read here.
"""

import fcntl
import os
import signal
import subprocess
import sys
import termios
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from vknode.host.shim import linux, seccomp
from vknode.host.shim.memory import MemoryLimit
from vknode.host.shim.namespaces import Namespaces

_MESSAGE_LIMIT = 500
_STDIN = 0
_SAME_GROUP = -1


class Confinement:
    """This is what holds for every command of a container. Making it may raise OSError."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.memory: MemoryLimit | None = None
        self.namespaces: Namespaces | None = None
        if config.get("memory_limit") and sys.platform == "linux":
            self.memory = MemoryLimit(config["memory_limit"])
        if config["namespaces"]:
            self.namespaces = Namespaces(config["namespaces"], config["cwd"])

    def apply(self) -> None:
        """Confine a new child of the shim, which then runs the command."""
        if self.memory:
            self.memory.enter()
        if self.namespaces:
            self.namespaces.enter()

        if self.namespaces and self.namespaces.is_sandbox:
            # A pod may have made its working directory a link, which root must not follow.
            self._drop_privileges()
            os.chdir(self.config["cwd"])
        else:
            os.chdir(self.config["cwd"])
            self._drop_privileges()

        if self.namespaces and self.namespaces.filter:
            seccomp.install(self.namespaces.filter)

    def _drop_privileges(self) -> None:
        """Become the container's user. Capabilities go last, since the other steps need them."""
        kept = self.config["capabilities"]
        user = self.config["user"]
        if kept is not None:
            with suppress(PermissionError):  # then no_new_privileges keeps them away
                linux.limit_capabilities(kept)
        if user:
            os.setgroups(user["groups"])
            os.setgid(user["gid"])
            os.setuid(user["uid"])
        if kept is not None:
            linux.drop_capabilities(kept)
        if self.config["no_new_privileges"]:
            linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)


class SpawnedCommand:
    """This is a command that runs in a process group of its own. Making it starts the command.

    `ends` are our ends of its input and its outputs, in that order. A terminal has one output.
    """

    def __init__(
        self, confinement: Confinement, words: Sequence[str], tty: bool, kept: Sequence[int] = ()
    ) -> None:
        """The command also gets the descriptors that are `kept`, under the same numbers."""
        if tty:
            self.ends, their_ends = _open_terminal(confinement.namespaces)
            default_variables = {"TERM": "xterm"}
        else:
            self.ends, their_ends = _open_pipes()
            default_variables = {}

        # Popen passes on no message from the child, so that goes through a pipe of ours.
        problem_reader, problem_writer = os.pipe()
        try:
            _give_to_user(their_ends, confinement.config["user"])
            stdin, stdout, stderr = their_ends
            self.process = subprocess.Popen(
                words,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=default_variables | confinement.config["env"],
                pass_fds=kept,
                start_new_session=True,
                preexec_fn=partial(_prepare_child, confinement, tty, problem_writer),
            )
        except subprocess.SubprocessError as error:
            close_all(self.ends)
            problem = os.read(problem_reader, _MESSAGE_LIMIT)
            raise OSError(problem.decode(errors="replace")) from error
        except BaseException:
            close_all(self.ends)
            raise
        finally:
            close_all([*their_ends, problem_reader, problem_writer])

    def signal(self, number: int) -> None:
        """Signal the command, unless it has been reaped. SIGKILL goes to its whole group."""
        if self.process.returncode is not None:
            return
        with suppress(OSError):
            if number == signal.SIGKILL:
                os.killpg(os.getpgid(self.process.pid), number)
            else:
                os.kill(self.process.pid, number)


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _give_to_user(ends: Iterable[int], user: Mapping[str, Any] | None) -> None:
    """Make a container's user the owner of its streams, so that it can open `/dev/stdout`."""
    if user:
        for end in ends:
            os.fchown(end, user["uid"], _SAME_GROUP)


def _prepare_child(confinement: Confinement, tty: bool, problem_writer: int) -> None:
    """Confine the new child from inside, and write the cause of any failure to the pipe."""
    try:
        if tty:
            fcntl.ioctl(_STDIN, termios.TIOCSCTTY, 0)  # make it the controlling terminal
        confinement.apply()
    except BaseException as error:
        problem = str(error) or repr(error)
        os.write(problem_writer, problem.encode(errors="replace")[:_MESSAGE_LIMIT])
        raise


def _open_terminal(namespaces: Namespaces | None) -> tuple[list[int], list[int]]:
    """Return our ends of a new terminal, and then a command's three. Each can be closed alone."""
    if namespaces:
        master, slave = namespaces.open_terminal()
    else:
        master, slave = os.openpty()
    our_ends = [os.dup(master), master]
    their_ends = [slave, os.dup(slave), os.dup(slave)]
    return our_ends, their_ends


def _open_pipes() -> tuple[list[int], list[int]]:
    """Return our ends of three new pipes, and then a command's."""
    their_stdin, our_stdin = os.pipe()
    our_stdout, their_stdout = os.pipe()
    our_stderr, their_stderr = os.pipe()
    return [our_stdin, our_stdout, our_stderr], [their_stdin, their_stdout, their_stderr]
