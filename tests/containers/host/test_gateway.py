"""A real gateway with a real pasta. The tests play both the agent and the pod's programs."""

import os
import random
import select
import signal
import socket
import struct
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, contextmanager

import anyio
import pytest
from anyio.abc import SocketStream

from tests.support.lab.debian import unpacked
from tests.support.network_host import (
    AS_ORDINARY_USER,
    HOST_ADDRESS,
    HOST_IPV6_ADDRESS,
    NetworkHost,
    socket_in,
    wait_until_ended,
)
from tests.support.tools import tool_dir
from tests.support.waiting import has_ended, until
from vknode.host.network import dns_messages as dns
from vknode.host.network.addresses import NAME_SERVER_ADDRESS, POD_ADDRESS, ROUTER_ADDRESS
from vknode.host.network.client import RelayedStream, ask_gateway, receive_line
from vknode.host.network.handle import GatewayHandle
from vknode.host.network.launch import stop_gateway
from vknode.host.network.protocol import (
    LINE_LIMIT,
    MOST_CONNECTIONS,
    MOST_PORTS,
    VERSION,
    Catalogue,
    encode_line,
    encode_piece,
)
from vknode.host.network.streams import reset
from vknode.host.shim.network import short_address

pytestmark = pytest.mark.real_time
SERVICE = "10.96.0.7"
WEB = "web.ns.svc.cluster.local"
MANY = [f"10.1.{number // 250}.{number % 250 + 1}" for number in range(400)]
CATALOGUE = Catalogue(
    domain="cluster.local",
    ports={SERVICE: [53, 80]},
    addresses={WEB: [SERVICE], "many.ns.svc.cluster.local": MANY},
    aliases={"near.ns.svc.cluster.local": WEB, "far.ns.svc.cluster.local": "www.site.test"},
    servers={f"_http._tcp.{WEB}": [(WEB, 80)]},
)
LAUNCH = "from vknode.host.network.launch import *; launch_gateway(Path(sys.argv[1]))"
TRIAL = "from vknode.host.network.launch import *; print(why_no_pod_network())"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with NetworkHost(tmp_path_factory.mktemp("host")) as machine:
        yield machine


def python_on(machine, code, *arguments, programs, before=()):
    words = [*machine.enter, *before, "env", f"PATH={programs}", sys.executable, "-c", code]
    return subprocess.check_output([*words, *arguments], text=True, timeout=90)


class Lab(GatewayHandle):
    """One running gateway, with ways into its pod's network."""

    def __init__(self, path, machine, stack):
        super().__init__(path)
        self.machine = machine
        self.processes = machine.helpers()
        self._stack = stack
        with self.call() as peer:
            peer.sendall(encode_line(version=VERSION, join=True))
            _, namespaces, _, _ = socket.recv_fds(peer, 100, 2)
        for namespace in namespaces:
            stack.callback(os.close, namespace)
        self._network = namespaces[-1]

    def call(self):
        peer = socket.socket(socket.AF_UNIX)
        peer.settimeout(30)
        with short_address(self.path) as address:
            peer.connect(address)
        return peer

    def socket(self, family=socket.AF_INET, kind=socket.SOCK_STREAM):
        return self._stack.enter_context(socket_in(self._network, family, kind))

    def dial(self, address, port):
        connection = self.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        connection.connect((address, port))
        return connection

    def is_refused(self, address, port):
        try:
            self.dial(address, port).recv(1)
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return False

    def listen(self, address, port):
        listener = self.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        listener.bind((address, port))
        listener.listen(2 * MOST_CONNECTIONS)
        return listener

    def sh(self, script):
        """Returns what a script prints in the pod's network, with the gateway as its resolver."""
        resolver = self.path.with_name("resolv.conf")
        resolver.write_text(f"search ns.svc.cluster.local\nnameserver {NAME_SERVER_ADDRESS}\n")
        script = f"mount --bind {resolver} /etc/resolv.conf || exit; {script}; true"
        enter = ["nsenter", f"--net=/proc/self/fd/{self._network}", "unshare", "--mount"]
        options = {"pass_fds": [self._network], "text": True, "timeout": 60}
        return subprocess.check_output([*enter, "sh", "-c", script], **options)

    async def ask(self, **request):
        return await ask_gateway(await self.connect(), **request)

    async def serve(self, catalogue=CATALOGUE):
        agent = await self.ask(serve=True)
        await agent.send(encode_line(catalogue=catalogue.encode()))
        await self.wait_for_catalogue(600)
        return agent

    def pasta(self):
        found = self.machine.helpers()
        running = [process for process in found if not has_ended(process)]
        return next((process for process in running if process.name().startswith("pas")), None)


@contextmanager
def running(machine, directory, programs, before=()):
    path = directory / ("long" * 40) / "gateway"
    python_on(machine, LAUNCH, path, programs=programs, before=before)
    with ExitStack() as stack:
        stack.callback(stop_gateway, path)
        lab = Lab(path, machine, stack)
        yield lab
    wait_until_ended(lab.processes)


@pytest.fixture
def lab(machine, tmp_path):
    with running(machine, tmp_path, tool_dir("passt"), AS_ORDINARY_USER) as lab:
        yield lab


async def read_all(stream):
    return b"".join([data async for data in stream])


def reaches(lab, address):
    listener = lab.machine.listen(address)
    lab.dial(address, listener.getsockname()[1]).sendall(b"hello")
    with listener.accept()[0] as caller:
        return caller.recv(10) == b"hello"


@pytest.mark.parametrize("before", [(), AS_ORDINARY_USER], ids=["root", "ordinary"])
@pytest.mark.parametrize("release", ["Debian 12", "conda-forge"])
def test_a_pod_reaches_the_hosts_addresses_but_not_its_loopback(machine, tmp_path, release, before):
    is_old = release == "Debian 12"
    programs = unpacked("bookworm", ["passt"]) / "usr/bin" if is_old else tool_dir("passt")
    private = machine.listen("127.0.0.1")
    _, port = private.getsockname()
    listening = machine.listening()
    with running(machine, tmp_path, programs, before) as lab:
        lab.listen("0.0.0.0", 53)
        assert machine.listening() == listening
        assert lab.is_refused("127.0.0.1", port)
        to_router = lab.socket()
        to_router.setblocking(False)  # an old pasta leaves this unanswered
        to_router.connect_ex((ROUTER_ADDRESS, port))
        for process in lab.processes:
            process.send_signal(signal.SIGTERM)
        assert reaches(lab, HOST_ADDRESS)
        assert reaches(lab, HOST_IPV6_ADDRESS)
        assert select.select([private], [], [], 0) == ([], [], [])
        assert not any(map(has_ended, lab.processes))
        assert lab.path.stat().st_mode & 0o777 == 0o600
        (gateway,) = [process for process in lab.processes if process.children()]
        gateway.kill()
        wait_until_ended(lab.processes)


def test_a_gateway_replaces_a_pasta_that_has_died_and_ends_with_its_directory(lab):
    old = lab.pasta()
    old.kill()
    new = until(lambda: lab.pasta() != old and lab.pasta(), "another pasta")
    assert reaches(lab, HOST_ADDRESS)
    lab.path.unlink()
    lab.path.parent.rmdir()
    wait_until_ended([*lab.processes, new])


def test_another_user_gets_no_answer_even_from_a_socket_that_it_can_open(machine, tmp_path):
    with running(machine, tmp_path, tool_dir("passt")) as lab:
        lab.path.chmod(0o666)
        lab.path.parent.chmod(0o755)
        with socket.socket(socket.AF_UNIX) as peer, short_address(lab.path) as address:
            peer.settimeout(10)
            os.seteuid(1234)
            try:
                peer.connect(address)
            finally:
                os.seteuid(0)
            assert peer.recv(100) == b""


async def test_a_pod_calls_its_own_service_and_each_direction_ends_by_itself(lab):
    request = random.Random(0).randbytes(8 * 2**20)
    listener = lab.listen(POD_ADDRESS, 80)

    async def copy(source, sink):
        async for data in source:
            await sink.send(data)
        await sink.send_eof()

    async def answer():
        async with await SocketStream.from_socket(listener.accept()[0]) as server:
            await server.send((await read_all(server))[::-1])

    async with await lab.serve() as agent:
        client = await SocketStream.from_socket(lab.dial(SERVICE, 80).dup())
        offer = await receive_line(agent)
        assert (offer["address"], offer["port"]) == (SERVICE, 80)
        async with (
            client,
            RelayedStream(await lab.ask(accept=offer["offer"])) as outbound,
            RelayedStream(await lab.ask(connect=80, loopback=False)) as inbound,
            anyio.create_task_group() as tasks,
        ):
            await agent.send(encode_line(catalogue=Catalogue(domain="cluster.local").encode()))
            tasks.start_soon(copy, outbound, inbound)
            tasks.start_soon(copy, inbound, outbound)
            tasks.start_soon(answer)
            await client.send(request)
            await client.send_eof()
            assert await read_all(client) == request[::-1]


async def test_a_connection_that_is_cut_at_either_end_is_never_taken_for_a_whole_one(lab):
    listener = lab.listen(POD_ADDRESS, 80)
    async with RelayedStream(await lab.ask(connect=80)) as stream:
        await stream.send(b"half")
    with listener.accept()[0] as server, pytest.raises(ConnectionResetError):
        server.makefile("rb").read()

    async with RelayedStream(await lab.ask(connect=80)) as stream:
        server, _ = listener.accept()
        server.sendall(b"half")
        reset(server)
        with pytest.raises(ConnectionResetError):
            await read_all(stream)


async def test_what_a_pod_has_sent_arrives_though_its_gateway_is_told_to_stop(lab):
    async with await lab.serve() as agent:
        with lab.dial(SERVICE, 80) as client:
            client.sendall(b"the result")
        offer = await receive_line(agent)
        with lab.call() as stopping:
            stopping.sendall(encode_line(version=VERSION, stop=True))
            await lab.started_at()
            async with RelayedStream(await lab.ask(accept=offer["offer"])) as stream:
                assert await read_all(stream) == b"the result"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
async def test_only_a_request_for_the_loopback_reaches_a_server_that_is_bound_there(lab, address):
    listener = lab.listen(address, 81)
    with pytest.raises(ConnectionRefusedError, match="connection refused at port 81"):
        await lab.ask(connect=81, loopback=False)
    with lab.call() as peer:
        peer.sendall(
            encode_line(version=VERSION, connect=81, loopback=True) + encode_piece(b"early")
        )
        with listener.accept()[0] as server:
            assert server.recv(10) == b"early"


async def test_a_later_agent_is_offered_what_waits_and_may_refuse_it(lab):
    async with await lab.serve() as first:
        client = lab.dial(SERVICE, 53)
        offer = await receive_line(first)
        async with await lab.ask(serve=True) as second:
            assert await receive_line(second) == offer
            assert await read_all(first) == b""
            await second.send(encode_line(refuse=offer["offer"]))
            with pytest.raises(ConnectionResetError):
                client.recv(1)
    with pytest.raises(ConnectionRefusedError, match="is waiting"):
        await lab.ask(accept=offer["offer"])


async def test_each_catalogue_replaces_the_routes_and_the_ports_of_the_last(lab):
    odd = {"127.0.0.1": [80], "10.96.0.9 dev eth0\nlink set lo down": [80]}
    ports = {SERVICE: list(range(1000, 1001 + MOST_PORTS)), HOST_ADDRESS: [80], **odd}
    async with await lab.serve(Catalogue(domain="cluster.local", ports=ports)) as agent:
        assert lab.is_refused(SERVICE, 80)
        assert lab.is_refused(SERVICE, 1000 + MOST_PORTS)
        assert "LOOPBACK,UP" in lab.sh("ip link show lo")
        await agent.send(encode_line(catalogue=CATALOGUE.encode()))
        until(lambda: HOST_ADDRESS not in lab.sh("ip route"), "the route to go")
        assert reaches(lab, HOST_ADDRESS)
        assert lab.is_refused(SERVICE, 1000)
        lab.dial(SERVICE, 80)
        assert (await receive_line(agent))["port"] == 80


async def test_connections_are_limited_in_each_direction_and_a_hang_up_frees_a_place(lab):
    lab.listen(POD_ADDRESS, 80)
    async with await lab.serve() as agent, AsyncExitStack() as stack:
        for _ in range(MOST_CONNECTIONS):
            lab.dial(SERVICE, 80)
            await receive_line(agent)
            last = await stack.enter_async_context(await lab.ask(connect=80))
        assert lab.is_refused(SERVICE, 80)
        with pytest.raises(ConnectionRefusedError, match=f"{MOST_CONNECTIONS} connections"):
            await lab.ask(connect=80)
        for_probe, *others = await lab.new_sockets()
        for made in (for_probe, *others):
            stack.enter_context(made)
        for_probe.settimeout(30)
        for_probe.connect((POD_ADDRESS, 80))
        await last.aclose()

        def has_room():
            with lab.call() as peer:
                peer.sendall(encode_line(version=VERSION, connect=80))
                return peer.recv(100) == encode_line()

        until(has_room, "a free place")


async def test_the_wait_for_a_catalogue_ends_with_one_or_when_the_gateway_is_old_enough(lab):
    async with await lab.ask(wait=0.1):
        pass
    with lab.call() as peer:
        peer.sendall(encode_line(version=VERSION, wait=600))
        await lab.started_at()
        peer.setblocking(False)
        with pytest.raises(BlockingIOError):
            peer.recv(100)
        peer.settimeout(30)
        async with await lab.serve():
            assert peer.recv(100) == encode_line()


async def test_a_bad_request_gets_an_error_and_harms_nothing(lab):
    started_at = await lab.started_at()
    for request in (
        b"\xff\n",
        b"[]\n",
        b"[" * 100_000 + b"\n",
        b"x" * (LINE_LIMIT + 1),
        encode_line(version=VERSION + 1, serve=True),
        encode_line(version=VERSION, connect=70_000),
        encode_line(version=VERSION, unknown=True),
    ):
        with lab.call() as peer:
            peer.sendall(request)
            assert peer.recv(1000).startswith(b'{"error": ')
    async with await lab.ask(serve=True) as agent:
        await agent.send(encode_line(catalogue={"domain": 1}))
        assert "error" in await receive_line(agent)
    assert await lab.started_at() == started_at


async def test_real_resolvers_get_the_clusters_names_and_those_of_the_host(lab):
    async with await lab.serve():
        pass

    def addresses(name):
        return {line.split()[0] for line in lab.sh(f"getent ahosts {name}").splitlines()}

    assert addresses("web") == addresses("WEB.ns.svc.Cluster.Local.") == {SERVICE}
    assert addresses("near") == {SERVICE}
    assert addresses("far") == addresses("www.site.test") == {"192.0.2.7"}
    assert addresses("many") == set(MANY)  # these fit only over TCP
    over_tcp = lab.sh("RES_OPTIONS=use-vc getent hosts files.site.test")
    assert over_tcp.split() == ["192.0.2.7", "files.site.test"]
    assert f"0 100 80 {WEB}" in lab.sh(f"busybox nslookup -type=srv _http._tcp.{WEB}.")
    assert "NXDOMAIN" in lab.sh("busybox nslookup missing.ns.svc.cluster.local.")
    no_data = lab.sh(f"busybox nslookup -type=aaaa {WEB}.")
    assert NAME_SERVER_ADDRESS in no_data
    assert "NXDOMAIN" not in no_data


async def test_malformed_queries_do_not_stop_the_name_server(lab):
    async with await lab.serve():
        pass
    query = dns.write_query(7, dns.name_of(WEB), dns.A)
    client = lab.socket(kind=socket.SOCK_DGRAM)
    client.connect((NAME_SERVER_ADDRESS, 53))
    pointer_to_itself = query[:12] + b"\xc0\x0c" + query[-4:]
    for message in (pointer_to_itself, *(query[:length] for length in range(12, len(query)))):
        client.send(message)
        assert dns.code_of(client.recv(1000)) == dns.FORMAT_ERROR
    client.send(b"")
    stream = lab.dial(NAME_SERVER_ADDRESS, 53)
    stream.sendall(struct.pack(">H", 3) + b"bad")
    assert stream.recv(10) == b""
    client.send(query)
    (record,) = dns.read_answers(client.recv(1000))
    assert socket.inet_ntoa(record.data) == SERVICE


def test_a_trial_says_what_the_host_lacks(machine, tmp_path):
    def lack(programs, *before):
        return python_on(machine, TRIAL, programs=programs, before=before)

    def with_none(kind):
        """Returns the words that give a command a user namespace that may have none of a kind."""
        limit = f"echo {int(kind == 'user')} > /proc/sys/user/max_{kind}_namespaces"
        script = f'{limit} && exec {" ".join(AS_ORDINARY_USER)} "$@"'
        return ["unshare", "--map-root-user", "sh", "-c", script, "sh"]

    assert lack(tool_dir("passt")) == "None\n"
    assert "install the package passt" in lack(tmp_path)
    assert "unprivileged user namespaces" in lack(tool_dir("passt"), *with_none("user"))
    assert "no network namespace" in lack(tool_dir("passt"), *with_none("net"))
    (tmp_path / "pasta").write_text("#!/bin/sh\necho it is broken >&2; exit 1\n")
    (tmp_path / "pasta").chmod(0o755)
    assert "pasta does not work (it is broken)" in lack(tmp_path)
    until(lambda: not machine.helpers(), "the trials' processes to end")
    with pytest.raises(subprocess.CalledProcessError):
        python_on(machine, LAUNCH, tmp_path / "gateway", programs=tmp_path)
    assert not (tmp_path / "gateway").exists()
