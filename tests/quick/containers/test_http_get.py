"""HTTP probes and hooks, against a server that sees their bytes."""

from collections import Counter
from types import SimpleNamespace

import anyio
import pytest

from tests.support.raw_http import HANGING_BODY, LARGE_HEADER, raw_server, redirect
from vknode import ContainerRuntime, Run
from vknode.concurrency.calls import Calls
from vknode.containers.probes.checker import Checker

pytestmark = pytest.mark.real_time

ANSWERS = {
    "/large": LARGE_HEADER,
    "/hangs": HANGING_BODY,
    "/silent": b"",
    "/loop": redirect("/loop"),
    "/choice": redirect("/loop", 300),
    "/away": redirect("http://other.invalid/"),
}


class Runtime(ContainerRuntime):
    start = observe = stop = None


@pytest.fixture
def server():
    with raw_server("127.0.0.1", ANSWERS) as server:
        yield server


async def check(server, kind, timeout=20, **action):
    """Returns the verdict of one try, and the reasons of its Events."""
    reasons = []
    context = SimpleNamespace(
        node=lambda name: {"status": {"nodeInfo": {"kubeletVersion": "v1.31.2-vknode"}}},
        event=lambda key, reason, message, warning: reasons.append(reason),
    )
    handler = {"httpGet": {"port": server.port, "scheme": "HTTP", **action}}
    spec = {
        "lifecycle": {"preStop": handler},
        "livenessProbe": handler | {"periodSeconds": 1, "timeoutSeconds": timeout},
    }
    calls = Calls()
    async with calls.draining():
        run = Run(key="k", container="main")
        checker = Checker(Runtime(context), calls, run, spec, lambda: ["127.0.0.1"], Counter())
        with anyio.fail_after(30):
            verdict = await (checker.hook(kind) if kind == "preStop" else checker.probe_once(kind))
    return verdict, reasons


@pytest.mark.parametrize(
    ("kind", "rest"),
    [
        ("livenessProbe", "kube-probe/1.31\r\nAccept: */*\r\nConnection: close"),
        ("preStop", "kube-lifecycle/1.31\r\nAccept: */*\r\nAccept-Encoding: gzip"),
    ],
)
async def test_a_request_has_a_kubelets_bytes(server, kind, rest):
    await check(server, kind, path="a/../%7eb?c=%7e")
    start = "GET /a/../%7eb?c=%7e HTTP/1.1\r\nHost: 127.0.0.1:PORT\r\nUser-Agent: "
    assert server.requests == [f"{start}{rest}\r\n\r\n"]


@pytest.mark.parametrize(
    ("path", "timeout", "outcome"),
    [
        ("/large", 20, (True, [])),
        ("/hangs", 0.5, (None, ["Unhealthy"])),
        ("/silent", 0.1, (False, ["Unhealthy"])),
        ("/loop", 20, (False, ["Unhealthy"])),
        ("/choice", 20, (True, ["ProbeWarning"])),
        ("/away", 20, (True, ["ProbeWarning"])),
    ],
)
async def test_an_answer_is_judged_as_by_a_kubelet(server, path, timeout, outcome):
    assert await check(server, "livenessProbe", timeout, path=path) == outcome


async def test_an_https_hook_falls_back_to_http_without_its_credentials(server):
    secret = [{"name": "authorization", "value": "secret"}]
    outcome = await check(server, "preStop", scheme="HTTPS", httpHeaders=secret)
    assert outcome == (True, [])
    assert ["secret" in request for request in server.requests] == [False]
