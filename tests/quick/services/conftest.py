"""An agent whose pods have a network of their own, behind a stand-in for their gateway.

The real gateway needs namespaces, so `tests/slurm/test_pod_network.py` has the whole path.
"""

import json
import queue
import socketserver
import threading
from contextlib import suppress

import anyio
import pytest

from tests.support.waiting import until
from vknode import Ended, Provider, Running
from vknode.host.network.protocol import PieceDecoder, encode_piece

AGENT_ADDRESS = "192.0.2.7"
"""The agent advertises this, since no endpoint may be on loopback, but listens on loopback."""
SLICES = "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices"


class StandInGateway(socketserver.ThreadingTCPServer):
    """Each port of its pod answers with its number and all that it was sent, at the end of that."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.is_up = True
        self.catalogue = None
        self.session = None
        self.answers = queue.SimpleQueue()
        """This gets the stream of each offer that is accepted, or None for one that is refused."""
        self.ended = threading.Event()

    def offer(self, address, port):
        """Have the pod dial an address. Return its connection, or None if the agent refuses it."""
        self.session.sendall(_line({"offer": 1, "address": address, "port": port}))
        return self.answers.get(timeout=30)

    def wait_for_name(self, name):
        """Return the addresses of a name, once the catalogue has it."""
        return until(lambda: self.catalogue and self.catalogue["addresses"].get(name), name)


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        request = json.loads(self.rfile.readline())
        if not self.server.is_up:
            return
        self.wfile.write(_line({}))
        if "serve" in request:
            self._serve()
        elif "accept" in request:
            self.server.answers.put(self.connection)
            self.server.ended.wait(60)
        else:
            assert not request["loopback"]
            decoder = PieceDecoder()
            answer = b"%d:" % request["connect"]
            while not decoder.has_ended and (received := self.rfile.read1()):
                answer += decoder.feed(received)
            self.wfile.write(encode_piece(answer) + encode_piece(b""))

    def _serve(self):
        self.server.session = self.connection
        with suppress(OSError):
            for line in self.rfile:
                message = json.loads(line)
                if "catalogue" in message:
                    self.server.catalogue = message["catalogue"]
                else:
                    self.server.answers.put(None)


def _line(fields):
    return json.dumps(fields).encode() + b"\n"


class Networked(Provider):
    """A pod's state follows its annotation `state`."""

    poll_interval = 0.1
    settling_time = 0
    gateway_port = 0

    async def start(self, run, pod):
        return Running()

    async def observe(self, runs):
        states = {"": Running(), "unready": Running(ready=False), "done": Ended(exit_code=0)}
        return {
            run.key: states[run.manifest["metadata"].get("annotations", {}).get("state", "")]
            for run in runs
        }

    async def stop(self, run, grace):
        return Ended(exit_code=0)

    def _has_own_network(self, manifest):
        return True

    async def _open_gateway(self, run):
        if run.manifest["metadata"].get("annotations", {}).get("gateway") == "broken":
            raise RuntimeError("the provider has a bug")
        return await anyio.connect_tcp("127.0.0.1", self.gateway_port)


@pytest.fixture
def gateway():
    with StandInGateway() as gateway:
        threading.Thread(target=gateway.serve_forever, args=[0.02], daemon=True).start()
        yield gateway
        gateway.ended.set()
        gateway.shutdown()


@pytest.fixture
def start(start_agent, gateway, api, name):
    """Starts an agent that may write EndpointSlices, unless `permitted` is false."""
    granted = []

    def start(*, permitted=True, address=AGENT_ADDRESS, others=()):
        if permitted and not granted:
            granted.append(True)
            verbs = ["list", "watch", "create", "update", "delete"]
            rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"]}
            api.grant(f"system:node:{name}", [rule | {"verbs": verbs}])
        declared = {"gateway_port": gateway.server_address[1], "_service_namespaces": others}
        provider = type("Networked", (Networked,), declared)
        return start_agent(provider, node_ip=address, kubelet_address="127.0.0.1")

    return start


@pytest.fixture
def slices(space):
    """Lists the EndpointSlices that vknode has written in the test's namespace."""
    query = "?labelSelector=endpointslice.kubernetes.io/managed-by%3Dvknode"
    return lambda: space.api.get(SLICES.format(space.name) + query)["items"]
