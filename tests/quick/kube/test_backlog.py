"""A client knows when its requests wait too long for their turn."""

from types import SimpleNamespace

import anyio

from vknode.concurrency.broadcast import Broadcast, Notifier
from vknode.kube.client import Client


async def test_a_client_is_behind_only_while_its_line_is_long(monkeypatch):
    async def answer_in_a_second(*request):
        await anyio.sleep(1)
        return SimpleNamespace(status=200), b"{}"

    monkeypatch.setattr(Client, "_send", answer_in_a_second)
    behind = []
    async with anyio.create_task_group() as tasks:
        client = Client("", Broadcast(None), Notifier(), tasks, 1, deadline=10, patient=False)
        for _ in range(5):
            tasks.start_soon(client.get, "/")
        await anyio.sleep(0.5)
        for _ in range(6):
            behind.append(client.is_behind)
            await anyio.sleep(1)
    assert behind == [False, False, False, True, True, False]
