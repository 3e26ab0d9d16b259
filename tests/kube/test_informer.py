import base64
from contextlib import asynccontextmanager

import anyio
import pytest

from vknode.kube import informer as informer_module
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError
from vknode.kube.informer import Informer
from vknode.kube.kubeconfig import find_target

MAPS = "/api/v1/namespaces/default/configmaps"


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
        version, items = await self._next("list")
        return {"metadata": {"resourceVersion": str(version)}, "items": items}

    @asynccontextmanager
    async def watch(self, path, query):
        events = await self._next(f"watch {query['resourceVersion']}")

        async def stream():
            for kind, obj in events:
                yield {"type": kind, "object": obj}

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
    script = Script((3, [item("a", 1)]), [("BOOKMARK", item("", 7))], ApiError(0, "refused"))
    informer, _ = await played(script)
    assert script.asked == ["list", "watch 3", "watch 7", "watch 7"]
    assert list(informer.objects) == ["a"]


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
