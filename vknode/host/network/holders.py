"""The gateway's two network namespaces, each held by a child process. This blocks.

The gateway itself stays in the host's network. A socket belongs for good to the namespace in which
it was made, so a holder makes sockets there and passes them out. It ends when the gateway does.

Without root, the first holder also makes a user namespace, which owns both networks. The user keeps
its own id in it, so a program that starts there has no capability. The gateway, which is outside
and has the same user, has them all, and so can bind any port.
"""

import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vknode.host.shim import linux

_READY = b"ready"
_MESSAGE_LIMIT = 1000
_CAP_NET_ADMIN = 12
# These are in seconds.
_ANSWER_TIMEOUT = 10
_COMMAND_TIMEOUT = 30


class NamespaceHolder:
    """This is a new network namespace. Making it forks, and may raise OSError.

    With a `sibling`, it belongs to the same user namespace as that one.
    """

    def __init__(self, sibling: "NamespaceHolder | None" = None) -> None:
        self._line, their_line = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if not self.pid:
            _be_holder(their_line, sibling.namespaces[:-1] if sibling else ())
        their_line.close()
        self._line.settimeout(_ANSWER_TIMEOUT)
        greeting = self._line.recv(_MESSAGE_LIMIT)
        if greeting != _READY:
            raise OSError(greeting.decode(errors="replace") or "a namespace's holder has ended")

        names = ["net"] if os.geteuid() == 0 else ["user", "net"]
        self.namespaces: list[int] = [
            os.open(f"/proc/{self.pid}/ns/{name}", os.O_RDONLY) for name in names
        ]
        """To be in this network, a process enters these in order."""

    def new_socket(
        self, family: int = socket.AF_INET, kind: int = socket.SOCK_STREAM
    ) -> socket.socket:
        """Return a non-blocking socket of this network, or raise OSError."""
        self._line.send(bytes([family, kind]))
        answer, descriptors, _, _ = socket.recv_fds(self._line, _MESSAGE_LIMIT, 1)
        if not descriptors:
            cause = "too many open files" if answer == _READY else answer.decode(errors="replace")
            raise OSError(f"cannot make a socket: {cause}")
        made = socket.socket(fileno=descriptors[0])
        made.setblocking(False)
        return made

    def configure(self, ip: str, commands: Sequence[str]) -> None:
        """Have the program `ip` try each command in this network. Raises OSError if any fails."""
        try:
            done = subprocess.run(
                [ip, "-force", "-batch", "-"],
                input="".join(f"{command}\n" for command in commands),
                capture_output=True,
                text=True,
                timeout=_COMMAND_TIMEOUT,
                preexec_fn=self._enter_as_administrator,
                check=False,
            )
        except subprocess.SubprocessError as error:
            raise OSError(f"cannot run {ip}: {error}") from error
        if done.returncode:
            first_complaint, _, _ = done.stderr.partition("\n")
            raise OSError(first_complaint or f"{ip} has exited with {done.returncode}")

    def has_ended(self) -> bool:
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT  # while it is not reaped, its PID stays ours
        return os.waitid(os.P_PID, self.pid, flags) is not None

    def end(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)

    def _enter_as_administrator(self) -> None:
        for namespace in self.namespaces:
            linux.setns(namespace)
        if os.geteuid() != 0:
            linux.pass_on_capability(_CAP_NET_ADMIN)


def _be_holder(line: socket.socket, user_namespace: Sequence[int]) -> None:
    """Be the child: make the namespace, and then a socket for each request. This never returns."""
    try:
        _make_namespaces(user_namespace)
        _allow_what_containerd_does()
        # pasta gives up most capabilities, and may then look only at a process that has no more.
        linux.drop_capabilities(())
        os.closerange(0, line.fileno())
        os.closerange(line.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        line.send(_READY)
        while True:
            family, kind = line.recv(2)  # this raises once the gateway has ended
            _send_socket(line, family, kind)
    except OSError as error:
        line.send(str(error).encode(errors="replace"))
    finally:
        os._exit(0)


def _make_namespaces(user_namespace: Sequence[int]) -> None:
    for namespace in user_namespace:
        linux.setns(namespace)
    if os.geteuid() != 0 and not user_namespace:
        try:
            _make_user_namespace()
        except OSError as error:
            raise OSError(
                f"this user cannot make a user namespace ({error.strerror}): have the host allow"
                " unprivileged user namespaces, in user.max_user_namespaces and in AppArmor"
            ) from error
    try:
        linux.unshare(linux.CLONE_NEWNET)
    except OSError as error:
        raise OSError(
            f"no network namespace can be made ({error.strerror}): have the host raise"
            " user.max_net_namespaces, and give a root agent CAP_SYS_ADMIN and CAP_NET_ADMIN"
        ) from error


def _make_user_namespace() -> None:
    user = os.geteuid()
    group = os.getegid()
    linux.unshare(linux.CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _allow_what_containerd_does() -> None:
    """Let any process of this network bind low ports and ping, unless `/proc/sys` is read-only."""
    groups = "0 2147483647" if os.geteuid() == 0 else f"{os.getegid()} {os.getegid()}"
    settings = {"ip_unprivileged_port_start": "0", "ping_group_range": groups}
    for name, value in settings.items():
        with suppress(OSError):
            Path("/proc/sys/net/ipv4", name).write_text(value)


def _send_socket(line: socket.socket, family: int, kind: int) -> None:
    try:
        made = socket.socket(family, kind)
    except OSError as error:  # the kernel may lack IPv6
        line.send(str(error).encode(errors="replace"))
        return
    with made:
        socket.send_fds(line, [_READY], [made.fileno()])
