"""Answers that a real engine gives only when it is in trouble, from a stand-in."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from vknode import Gone, Run
from vknode.providers.docker import DockerProvider, images
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.engine import EngineError

pytestmark = pytest.mark.real_time


@asynccontextmanager
async def provider_on(answers, events):
    async def answer(request):
        status, *lines = answers.get(request.path, (404, {"message": "no such thing"}))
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
