"""Services reach a pod that has a network of its own, on a real API server."""

import socket
from contextlib import suppress

import pytest

from tests.support.space import container
from tests.support.waiting import until

WEB = {"labels": {"app": "web"}}
PORTS = [{"name": "http", "port": 80, "targetPort": "web"}, {"name": "admin", "port": 81}]


def run_web(space, name="p", **spec):
    ports = [{"name": "web", "containerPort": 8080}]
    return space.run(name, WEB, containers=[container(ports=ports)], **spec)


def serve_web(space, name="web", **spec):
    space.create("services", name, spec={"selector": WEB["labels"], "ports": PORTS} | spec)


def wait_for(slices, what, **conditions):
    """Return the only slice, once its endpoint has these conditions."""

    def found():
        listed = slices()
        if len(listed) != 1:
            return None
        return conditions.items() <= listed[0]["endpoints"][0]["conditions"].items() and listed[0]

    return until(found, what)


def ask(endpoint_slice, port_name):
    (port,) = [port["port"] for port in endpoint_slice["ports"] if port["name"] == port_name]
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(b"hello")
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def is_closed(endpoint_slice, port_name):
    """A port closes while its slice is being deleted, and resets whoever called just before."""
    with pytest.raises(OSError) as failure:  # noqa: PT011 (any failure, but never an answer)
        ask(endpoint_slice, port_name)
    return isinstance(failure.value, ConnectionRefusedError)


def set_state(space, state):
    space.api.patch(space.path("pods", "p"), {"metadata": {"annotations": {"state": state}}})


def test_an_endpoint_leads_to_the_pod_follows_its_readiness_and_ends_with_it(space, start, slices):
    start()
    run_web(space, restartPolicy="Never")
    assert "podIP" not in space.wait_ready()["status"]
    serve_web(space)
    ready = wait_for(slices, "a ready endpoint", ready=True)
    assert ready["metadata"]["labels"]["kubernetes.io/service-name"] == "web"
    assert ready["endpoints"][0]["addresses"] == ["192.0.2.7"]
    assert (ask(ready, "http"), ask(ready, "admin")) == (b"8080:hello", b"81:hello")

    set_state(space, "unready")
    wait_for(slices, "an unready endpoint", ready=False, serving=False)
    set_state(space, "done")
    until(lambda: not slices(), "the slice to go")
    until(lambda: is_closed(ready, "http"), "the agent's port to close")


def test_an_endpoint_is_unready_while_the_gateway_cannot_be_reached(space, start, slices, gateway):
    start()
    serve_web(space)
    run_web(space)
    ready = wait_for(slices, "a ready endpoint", ready=True)
    gateway.is_up = False
    gateway.session.shutdown(socket.SHUT_RDWR)
    wait_for(slices, "an unready endpoint", ready=False)
    with pytest.raises(OSError):  # noqa: PT011 (a reset, and never a clean end with no data)
        ask(ready, "http")
    gateway.is_up = True
    assert ask(wait_for(slices, "a ready endpoint", ready=True), "http") == b"8080:hello"


def test_an_error_of_the_provider_costs_one_connection_and_not_the_agent(space, start, slices):
    def set_gateway(state):
        space.api.patch(space.path("pods", "p"), {"metadata": {"annotations": {"gateway": state}}})

    def answers():
        with suppress(OSError):
            return ask(ready, "http") == b"8080:hello"

    start()
    serve_web(space)
    run_web(space)
    ready = wait_for(slices, "a ready endpoint", ready=True)
    set_gateway("broken")
    until(lambda: not answers(), "a connection to fail")
    set_gateway("mended")
    until(answers, "the same port to answer again")


def test_an_endpoint_moves_to_the_next_agent_which_clears_away_stale_ones(space, start, slices):
    first = start()
    for name in ("web", "old"):
        serve_web(space, name)
    for name in ("p", "q"):
        run_web(space, name)

    def readiness():
        return [item["endpoints"][0]["conditions"]["ready"] for item in slices()]

    until(lambda: readiness() == [True] * 4, "four ready endpoints")
    first.stop()
    assert readiness() == [False] * 4

    space.api.delete(space.path("services", "old"))
    space.delete("q", grace=0)
    start(address="192.0.2.8")
    moved = wait_for(slices, "one ready endpoint", ready=True)
    assert moved["endpoints"][0]["addresses"] == ["192.0.2.8"]
    assert ask(moved, "http") == b"8080:hello"


def test_a_slice_is_repaired_and_goes_when_the_pod_is_no_longer_selected(space, start, slices):
    start()
    serve_web(space)
    run_web(space)
    deleted = wait_for(slices, "a ready endpoint", ready=True)["metadata"]
    path = f"/apis/discovery.k8s.io/v1/namespaces/{space.name}/endpointslices/{deleted['name']}"
    space.api.delete(path)
    assert wait_for(slices, "a new slice", ready=True)["metadata"]["uid"] != deleted["uid"]
    space.api.patch(space.path("pods", "p"), {"metadata": {"labels": {"app": "other"}}})
    until(lambda: not slices(), "the slice to go")


@pytest.mark.parametrize(
    ("agent", "service", "cause"),
    [
        ({"permitted": False}, {}, "rbac.podNetwork"),
        ({"address": "127.0.0.1"}, {}, "--node-ip"),
        ({}, {"clusterIP": "None"}, "headless"),
        ({}, {"ports": [{"port": 53, "protocol": "UDP"}]}, "only TCP"),
    ],
)
def test_a_service_that_cannot_reach_its_pod_says_why(space, start, slices, agent, service, cause):
    start(**agent)
    serve_web(space, **service)
    run_web(space)
    (event,) = until(lambda: space.events("ServiceNotServed"), "the Warning")
    assert cause in event["message"]
    assert slices() == []
