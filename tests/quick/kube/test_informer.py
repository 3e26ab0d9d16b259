import base64
from contextlib import asynccontextmanager

import anyio
import pytest

from tests.support.api import audit
from tests.support.waiting import until
from vknode.kube import client
from vknode.kube import informer as informer_module
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError, WatchBroken
from vknode.kube.informer import Informer
from vknode.kube.kubeconfig import find_target

MAPS = "/api/v1/namespaces/default/configmaps"
BROKEN, REFUSED = WatchBroken(0, "the watch broke off"), ApiError(0, "refused")


def item(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


class Script:
    """Lists and watches, each a value or an error, in order."""

    def __init__(self, *steps):
        self.steps, self.asked = list(steps), []

    async def _next(self, what):
        self.asked.append(what)
        if not self.steps:
            await anyio.sleep_forever()
        if isinstance(step := self.steps.pop(0), Exception):
            raise step
        return step

    async def get(self, path, query):
        version, items = await self._next("version" if query["limit"] == 1 else "list")
        return {"metadata": {"resourceVersion": str(version)}, "items": items}

    @asynccontextmanager
    async def watch(self, path, query):
        events = await self._next(f"watch {query['resourceVersion']}")

        async def stream():
            for event in events:
                if isinstance(event, Exception):
                    raise event
                yield {"type": event[0], "object": event[1]}

        yield stream()


async def played(script):
    changes = []
    informer = Informer(script, "/x", {}, lambda key, obj: changes.append((key, bool(obj))))
    with anyio.move_on_after(60):
        await informer.run()
    return informer, changes


async def test_a_410_leads_to_a_new_list_that_reports_only_the_differences():
    script = Script(
        (3, [item("kept", 1), item("lost", 2)]),
        [("ERROR", {"code": 410, "message": "too old"})],
        ApiError(500, "not now"),
        (9, [item("kept", 1), item("new", 8)]),
    )
    _, changes = await played(script)
    assert script.asked == ["list", "watch 3", "list", "list", "watch 9"]
    assert changes == [("kept", True), ("lost", True), ("lost", False), ("new", True)]


async def test_a_broken_watch_resumes_from_the_last_bookmark_and_loses_nothing():
    script = Script((3, [item("a", 1)]), [("BOOKMARK", item("", 7)), BROKEN], (7, []))
    informer, _ = await played(script)
    assert script.asked == ["list", "watch 3", "version", "watch 7"]
    assert list(informer.objects) == ["a"]


async def test_a_watch_that_ends_is_reopened_with_no_other_request():
    script = Script((3, []), [("BOOKMARK", item("", 7))], [])
    await played(script)
    assert script.asked == ["list", "watch 3", "watch 7", "watch 7"]


@pytest.mark.parametrize(
    ("steps", "asked"),
    [
        pytest.param([[], REFUSED], "watch 90", id="a watch cannot be opened"),
        pytest.param([[BROKEN], REFUSED], "version", id="the server is away"),
        pytest.param([[BROKEN], (5, [])], "version", id="its versions have gone back"),
    ],
)
async def test_a_new_list_brings_in_older_objects(steps, asked):
    restored = (5, [item("a", 2)]), [("ADDED", item("b", 6))]
    script = Script((90, [item("a", 80), item("lost", 85)]), *steps, *restored)
    informer, _ = await played(script)
    assert script.asked == ["list", "watch 90", asked, "list", "watch 5", "watch 6"]
    assert informer.objects == {"a": item("a", 2), "b": item("b", 6)}


@pytest.mark.parametrize("code", [429, 401])
async def test_a_watch_that_is_turned_away_resumes_with_no_list(code):
    refused = ApiError(code, "not now")
    script = Script((3, []), [("BOOKMARK", item("", 7))], refused, refused)
    await played(script)
    assert script.asked == ["list", "watch 3", "watch 7", "watch 7", "watch 7"]


async def test_a_throttled_list_or_check_of_the_version_is_made_again():
    throttled = ApiError(429, "too many requests")
    script = Script(throttled, (3, []), [BROKEN], throttled, (3, []))
    await played(script)
    assert script.asked == ["list", "list", "watch 3", "version", "version", "watch 3"]


@pytest.mark.parametrize(("told", "waited"), [(45, 45), (86400, 300)])
async def test_a_watch_that_ends_with_a_429_resumes_after_the_wait_that_it_names(told, waited):
    status = {"code": 429, "message": "too many", "details": {"retryAfterSeconds": told}}
    script = Script((3, []), [("ERROR", status)])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(Informer(script, "/x", {}, print).run)
        await anyio.sleep(waited - 0.1)
        assert script.asked == ["list", "watch 3"]
        await anyio.sleep(0.2)
        assert script.asked == ["list", "watch 3", "watch 3"]
        tasks.cancel_scope.cancel()


async def test_the_answer_to_a_write_counts_only_if_it_is_ahead_of_the_watch():
    informer, _ = await played(Script((3, [item("a", 1)]), [("DELETED", item("a", 5))]))
    informer.wrote(item("a", 4))
    informer.wrote(item("b", 6))
    assert list(informer.objects) == ["b"]


@pytest.mark.real_time
async def test_pages_and_very_large_objects_come_through_from_a_real_server(
    control_plane, api, name, monkeypatch
):
    def create(suffix, **content):
        metadata = {"name": f"{name}-{suffix}", "labels": {"test": name}}
        api.create(MAPS, {"metadata": metadata, **content})

    monkeypatch.setattr(informer_module, "_PAGE", 2)
    for number in range(5):
        create(number, binaryData={"b": base64.b64encode(b"\0").decode()})
    arrived = anyio.Event()

    def changed(key, obj):
        if key.endswith("large"):
            arrived.set()

    async with (
        connect(lambda: find_target(control_plane.kubeconfig, None)) as connection,
        anyio.create_task_group() as tasks,
    ):
        informer = Informer(connection.watches, MAPS, {"labelSelector": f"test={name}"}, changed)
        tasks.start_soon(informer.run)
        with anyio.fail_after(30):
            await informer.wait_synced()
            assert len(informer.objects) == 5
            create("large", data={"text": "<" * 1_000_000})  # six megabytes once escaped
            await arrived.wait()
        tasks.cancel_scope.cancel()
    assert len(informer.objects[f"{name}-large"]["data"]["text"]) == 1_000_000


def test_a_silent_watch_is_reopened_with_no_warning(
    control_plane, space, start_agent, logs, monkeypatch
):
    def pod_watches():
        requests = audit(control_plane, f"system:node:{space.name}")
        return {
            request["auditID"]
            for request in requests
            if request["verb"] == "watch" and request["objectRef"]["resource"] == "pods"
        }

    monkeypatch.setattr(client, "_WATCH_SILENCE", 0.2)
    start_agent()
    until(lambda: len(pod_watches()) >= 3, "the watch to be reopened twice")
    space.run()
    space.wait_ready()
    assert logs.named("watch_failed") == []
