"""Answers that a real engine gives only when it is in trouble, from a stand-in."""

import base64
import json
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest
from aiohttp import web

from vknode import Gone, Run, Usage
from vknode.cli.doctor.docker import routing_finding
from vknode.providers.docker import DockerProvider, images
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.engine import Engine, EngineError

pytestmark = pytest.mark.real_time


@asynccontextmanager
async def provider_on(answers, events, requests=None, api="1.44"):
    async def answer(request):
        if request.path == "/_ping":
            return web.Response(headers={"Api-Version": api})
        if requests is not None:
            requests.append(request)
        path = re.sub(r"^/v[\d.]+", "", request.path)
        status, *lines = answers.get(path, (404, {"message": "no such thing"}))
        return web.Response(status=status, text="\n".join(map(json.dumps, lines)))

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    context = SimpleNamespace(
        config=DockerConfig(host=f"tcp://127.0.0.1:{runner.addresses[0][1]}"),
        owner="o",
        node_names=("n",),
        changed=events.append,
        event=lambda key, reason, message, warning: events.append((key, message)),
    )
    try:
        async with (provider := DockerProvider(context)).lifespan():
            yield provider
    finally:
        await runner.cleanup()


async def test_one_containers_error_does_not_hide_the_others():
    events = []
    answers = {"/containers/json": (200, []), "/containers/a/json": (500, {"message": "no layer"})}
    async with provider_on(answers, events) as provider:
        states = await provider.observe([Run(key=key, container=key) for key in "ab"])
    assert (states, events) == ({"b": Gone()}, [("a", "Cannot observe container a: no layer")])


async def test_a_malformed_event_does_not_end_the_lifespan():
    async with provider_on(
        {"/events": (200, {"Actor": {}}), "/containers/json": (200, [])}, []
    ) as provider:
        for _ in range(20):  # long enough for the event to have been read
            assert await provider.discover() == []


async def test_a_container_that_is_removed_as_it_starts_keeps_the_engines_message():
    class Once(dict):
        def get(self, path, default):
            return self.pop(path, default)

    answers = Once({"/containers/a/json": (200, {"State": {"Status": "created"}})})
    async with provider_on(answers, []) as provider:
        state = await provider.start(Run(key="a"), None)
    assert (state.reason, state.message) == ("StartError", "no such thing")


@pytest.mark.parametrize("error", [{"error": "no space"}, {"errorDetail": {"message": "no space"}}])
async def test_an_error_in_the_middle_of_a_pull_fails_it(error):
    answers = {"/images/create": (200, {"status": "Downloading"}, error, {"status": "Done"})}
    async with provider_on(answers, []) as provider:
        with pytest.raises(EngineError, match="no space"):
            await images.pull(provider._engine, "app:1", ())


async def test_cpu_is_measured_on_a_host_with_no_memory_cgroup():
    stats = {"cpu_stats": {"cpu_usage": {"total_usage": 2 * 10**9}}, "memory_stats": {}}
    ended = {"cpu_stats": {"cpu_usage": {"total_usage": 0}}, "memory_stats": {}}
    answers = {"/containers/a/stats": (200, stats), "/containers/b/stats": (200, ended)}
    async with provider_on(answers, []) as provider:
        found = await provider.stats("n", [Run(key=key, container=key) for key in "ab"])
    assert found.containers == {("a", "a"): Usage(cpu_seconds=2, memory_bytes=0)}


async def test_a_dead_container_with_no_name_hides_no_other():
    listed = [{"Id": "0", "Names": [], "State": "dead"}, {"Id": "1", "Names": ["/a"]}]
    async with provider_on({"/containers/json": (200, listed)}, []) as provider:
        assert await provider.discover() == [Run(key="a", handle="1")]


@pytest.mark.parametrize(("api", "prefix"), [("1.41", "/v1.41/"), ("1.100", "/v1.52/")])
async def test_paths_have_the_newest_version_that_both_sides_know(api, prefix):
    requests = []
    async with provider_on({"/containers/json": (200, [])}, [], requests, api) as provider:
        await provider.discover()
    assert {request.path[: len(prefix)] for request in requests} == {prefix}


@pytest.mark.parametrize(
    ("image", "server"),
    [("app:1", "https://index.docker.io/v1/"), ("a.example:5000/app:1", "a.example:5000")],
)
async def test_credentials_name_their_server(image, server):
    requests = []
    async with provider_on({"/images/create": (200, {})}, [], requests) as provider:
        await images.pull(provider._engine, image, [{"username": "me", "password": "pw"}])
    (sent,) = filter(None, (request.headers.get("X-Registry-Auth") for request in requests))
    assert json.loads(base64.urlsafe_b64decode(sent))["serveraddress"] == server


async def test_a_tcp_host_with_no_port_has_dockers(monkeypatch):
    async def refuse(host, port):
        raise ConnectionRefusedError(f"{host}:{port}")

    monkeypatch.setattr(anyio, "connect_tcp", refuse)
    engine = Engine("tcp://127.0.0.1")
    await engine.aclose()
    with pytest.raises(ConnectionRefusedError, match=":2375"):
        await engine._connect()


@pytest.mark.parametrize(
    ("version", "mode", "warns"),
    [("28.0.1", "nat", True), ("29.1.0", "nat-unprotected", False), ("27.5.1", "nat", False)],
)
async def test_doctor_says_how_to_open_a_network_that_docker_filters(version, mode, warns):
    options = {"com.docker.network.bridge.gateway_mode_ipv4": mode}
    answers = {
        "/version": (200, {"Version": version}),
        "/networks/bridge": (200, {"Driver": "bridge", "Options": options}),
    }
    async with provider_on(answers, []) as provider:
        finding = await routing_finding(provider.context.config)
    assert ("=nat-unprotected" in finding.fix) if warns else not finding
