"""The way from a client to a server in a Slurm job: through vknode, and through `ssh -L`.

Both go through the test site's login node to the same program, `relay_server.py`, on the same
compute node. Each way is a context manager that starts the server and yields an `Endpoint`.
"""

import asyncio
import json
import shlex
import socket
import statistics
import subprocess
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.benchmarks import relay_server
from tests.benchmarks.arena import arena
from tests.benchmarks.load import running
from tests.support.agents import ROOT
from tests.support.channel import stand_in_job
from tests.support.site import system
from tests.support.site.cluster import Site
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port

SSH = "ssh-L"
"""This is the other contestant."""
NODE = "c1"
SERVER = [system.PYTHON, "-c", Path(relay_server.__file__).read_text()]

_ADVERTISED = "192.0.2.7"
"""No endpoint may be on loopback, so the agent only listens there. Nothing is sent here."""
_MEBIBYTES = 512
_SMALL = 100
_REQUESTS = 500
_CONNECTIONS = 100
_TIMEOUT = 120


class Endpoint(NamedTuple):
    """A client connects here."""

    host: str
    port: int
    process: psutil.Process
    """The way's CPU time is that of this process, its descendants and the whole site."""


async def slurm_relay(contestant):
    way = _through_ssh if contestant == SSH else _through_vknode
    with Site() as site:
        async with way(site) as endpoint:
            return await asyncio.to_thread(_measure, site, endpoint)


@asynccontextmanager
async def _through_vknode(site):
    """The client connects where kube-proxy would send it: to the endpoint that the agent writes."""
    file = site.shared / "provider.json"
    own = {"runtime": "none", "network": "pod", "options": {"nodelist": NODE}, "pollInterval": 10}
    file.write_text(json.dumps(site.config(site.shared / "work") | own))
    flags = ["--provider=slurm", f"--provider-config={file}"]
    flags += [f"--node-ip={_ADVERTISED}", "--kubelet-address=127.0.0.1"]
    async with arena("vknode", 1, flags=flags) as ring:

        def kubectl(*arguments):
            command = ring.kubectl(*arguments)
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        def relayed_port():
            ours = "--selector=endpointslice.kubernetes.io/managed-by=vknode"
            return kubectl("get", "endpointslices", ours, "-ojsonpath={.items[*].ports[0].port}")

        _, (pod,) = await ring.load.run_pods(1, running(*SERVER))
        kubectl("label", "pod", pod, "app=server")
        kubectl("expose", "pod", pod, f"--port={relay_server.PORT}")
        port = await asyncio.to_thread(until, relayed_port, "the endpoint")
        yield Endpoint("127.0.0.1", int(port), ring.process)
    site.clear()


@asynccontextmanager
async def _through_ssh(site):
    port = reserve_port()
    forward = f"-L127.0.0.1:{port}:{NODE}:{relay_server.PORT}"
    command = ["ssh", "-T", forward, *shlex.split(site.ssh), "cat"]  # a session, as the agent has
    with stand_in_job(site, *SERVER, node=NODE), _running(*command) as process:
        yield Endpoint("127.0.0.1", port, process)


@contextmanager
def _running(*command):
    quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with psutil.Popen(command, cwd=ROOT, **quiet) as process:
        try:
            yield process
        finally:
            process.kill()


def _measure(site, endpoint):
    buffer = relay_server.new_buffer()

    def connect():
        connection = socket.create_connection((endpoint.host, endpoint.port), _TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def exchange(connection, up=_SMALL, down=_SMALL):
        relay_server.send_zeros(connection, up, first=relay_server.REQUEST.pack(up, down))
        relay_server.discard(connection, down, buffer)

    def connect_and_exchange():
        with connect() as connection:
            exchange(connection)

    def answers():
        with suppress(ConnectionError):
            connect_and_exchange()
            return True

    until(answers, "the server", _TIMEOUT)
    figures = {"a new connection and its request, ms": _median(connect_and_exchange, _CONNECTIONS)}
    with connect() as connection:
        figures["a request on an open one, ms"] = _median(lambda: exchange(connection), _REQUESTS)
        size = _MEBIBYTES * 2**20
        for direction, sizes in {"to the pod": (size, 1), "from the pod": (1, size)}.items():
            cpu_before = _cpu_seconds(site, endpoint)
            seconds = _seconds_of(exchange, connection, *sizes)
            cpu = _cpu_seconds(site, endpoint) - cpu_before
            figures[f"{direction}, MiB/s"] = _MEBIBYTES / seconds
            figures[f"{direction}, CPU s per GiB"] = cpu * 1024 / _MEBIBYTES
    return figures


def _median(function, times):
    """Returns the milliseconds that a call takes."""
    return 1000 * statistics.median(_seconds_of(function) for _ in range(times))


def _seconds_of(function, *arguments):
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def _cpu_seconds(site, endpoint):
    processes = {endpoint.process, *endpoint.process.children(recursive=True)}
    for host in site.hosts.values():
        processes.update(host.processes())
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total
