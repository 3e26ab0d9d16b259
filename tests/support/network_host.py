"""A host for pods with networks of their own, in namespaces that nothing else shares.

It has no route to anywhere. It has addresses beside its loopback, a `/dev/net/tun` that any user
can open, and CoreDNS on its loopback as its resolver, which knows the names in `ZONE`.
"""

import os
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil

from tests.support.engines import required
from tests.support.tools import tool_dir
from tests.support.waiting import has_ended, until
from vknode.host.shim import linux

HOST_ADDRESS = "192.0.2.1"
HOST_IPV6_ADDRESS = "2001:db8::1"
AS_ORDINARY_USER = ["unshare", "--map-user=1000", "--map-group=1000"]
ZONE = """\
$ORIGIN site.test.
@ 60 IN SOA ns admin 1 60 60 60 60
files 60 IN A 192.0.2.7
www 60 IN CNAME files
"""
_SET_UP = f"""
set -e
ip link set lo up
ip link add site0 type veth peer name site1
ip link set site0 up
ip link set site1 up
ip address add {HOST_ADDRESS}/24 dev site0
ip address add {HOST_IPV6_ADDRESS}/64 dev site0 nodad
mount -t tmpfs tmpfs /dev/net
mknod -m 666 /dev/net/tun c 10 200
mount --bind resolv.conf /etc/resolv.conf
exec "$0" -conf Corefile
"""


def socket_in(namespace, family=socket.AF_INET, kind=socket.SOCK_STREAM):
    """Returns a socket of the network namespace with this descriptor."""

    def make():
        linux.setns(namespace)  # which moves only this thread
        return socket.socket(family, kind)

    with ThreadPoolExecutor(1) as thread:
        made = thread.submit(make).result()
    made.settimeout(30)
    return made


class NetworkHost:
    """Use it as a context manager. `enter` are the words that run a command on it."""

    def __init__(self, directory):
        assert os.geteuid() == 0, "these tests need root"
        required("ip", "iproute2")
        (directory / "zone").write_text(ZONE)
        (directory / "Corefile").write_text("site.test {\nbind 127.0.0.53\nfile zone\n}\n")
        (directory / "resolv.conf").write_text("search site.test\nnameserver 127.0.0.53\n")
        self._stack = ExitStack()
        words = [
            "unshare",
            "--net",
            "--mount",
            "sh",
            "-c",
            _SET_UP,
            tool_dir("coredns") / "coredns",
        ]
        self._resolver = subprocess.Popen(words, cwd=directory, stdout=subprocess.PIPE)
        self._stack.enter_context(self._resolver)
        self._stack.callback(self._resolver.kill)
        assert self._resolver.stdout.readline(), "the host's namespaces could not be set up"
        self.enter = ["nsenter", f"--target={self._resolver.pid}", "--net", "--mount"]
        self.namespace = os.open(f"/proc/{self._resolver.pid}/ns/net", os.O_RDONLY)
        self._stack.callback(os.close, self.namespace)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def listen(self, address, port=0):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = self._stack.enter_context(socket_in(self.namespace, family))
        listener.bind((address, port))
        listener.listen()
        return listener

    def listening(self):
        """Returns what listens for TCP or UDP on this host, as addresses with ports."""
        words = [*self.enter, "ss", "--no-header", "--numeric", "--listening", "--tcp", "--udp"]
        lines = subprocess.check_output(words, text=True).splitlines()
        return {line.split()[4] for line in lines}

    def lead_out(self, port):
        """Lets programs here reach a port of the machine's own loopback."""
        self._forward(self.listen("127.0.0.1", port), socket.socket, port)

    def lead_in(self, port):
        """Lets the machine reach a port of this host's loopback."""
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", port)))
        self._forward(listener, lambda: socket_in(self.namespace), port)

    def helpers(self):
        """Returns the gateways on this host, with their holders and pastas."""
        ours = os.readlink(f"/proc/{self._resolver.pid}/ns/mnt")  # noqa: PTH115
        found = []
        for process in psutil.process_iter(["cmdline"]):
            if any(word.endswith("/network/main.py") for word in process.info["cmdline"] or ()):
                with suppress(OSError, psutil.Error):
                    if os.readlink(f"/proc/{process.pid}/ns/mnt") == ours:  # noqa: PTH115
                        found += [process, *process.children()]
        return set(found)

    def _forward(self, listener, new_socket, port):
        def serve():
            with suppress(OSError):
                while True:
                    near, _ = listener.accept()
                    threading.Thread(target=join, args=[near], daemon=True).start()

        def join(near):
            with near, new_socket() as far, suppress(OSError):
                far.settimeout(None)
                far.connect(("127.0.0.1", port))
                back = threading.Thread(target=_copy, args=[far, near], daemon=True)
                back.start()
                _copy(near, far)
                back.join()

        listener.settimeout(None)
        self._stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=serve, daemon=True).start()


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def wait_until_ended(processes):
    assert processes
    until(lambda: all(map(has_ended, processes)), "the network's processes to end")
