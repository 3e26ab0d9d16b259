"""Pods of `process` share the host's ports, and none is taken for another."""

import re
import sys

import pytest

from tests.support.agents import http_get
from tests.support.space import status_of
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has namespaces")

TAKEN = "belongs to another process"


def forward(host, pod, port):
    kubectl = host.begin("port-forward", "--address=127.0.0.1", pod, f":{port}")
    return kubectl, int(re.search(rb":(\d+) ->", kubectl.stdout.readline())[1])


def test_a_pod_whose_port_is_taken_never_reaches_the_pod_that_has_it(
    ordinary_user, sandboxed, port
):
    host, space = sandboxed, sandboxed.space
    probe = {"httpGet": {"port": port, "path": "/page"}, "periodSeconds": 1}
    daemon = host.idler(f"echo first > page; (setsid {host.serve(port)} &)", "daemon")
    main = host.idler(readinessProbe=probe)
    host.run(main, daemon, name="first", shareProcessNamespace=True)
    space.wait_ready("first")

    stray = {"httpGet": {"port": port, "path": "/stray"}}
    probed = host.idler(readinessProbe={"tcpSocket": {"port": port}, "periodSeconds": 1})
    hooked = host.idler(name="hooked", lifecycle={"postStart": stray})
    host.run(probed, hooked, name="second", restartPolicy="Never")
    for reason in ("Unhealthy", "FailedPostStartHook"):
        until(lambda reason=reason: TAKEN in str(space.events(reason)), reason, 10)
    pod = space.wait(lambda pod: "running" in status_of(pod, "main")["state"], "it", "second")
    assert not status_of(pod, "main")["ready"]

    kubectl, local = forward(host, "second", port)
    with pytest.raises(ConnectionError):
        http_get(local, "/stray")
    assert TAKEN in kubectl.communicate(timeout=30)[1].decode()
    _, local = forward(host, "first", port)
    assert http_get(local, "/page") == (200, "first\n")
    assert "/stray" not in host.logs("-c", "daemon", pod="first")
