"""A watch that a real API server refuses at first is resumed in time, and misses nothing."""

import random

import anyio
from aiohttp import web

from tests.support.api import edited
from tests.support.gateway import Gateway
from vknode.kube.connection import connect
from vknode.kube.informer import Informer
from vknode.kube.kubeconfig import find_target


class ThrottlingGateway(Gateway):
    """Refuses the first watch, and notes each request with its time."""

    def __init__(self, kubeconfig, headers):
        super().__init__(kubeconfig, random.Random(0))
        self.headers = headers
        self.requests = []

    async def _handle(self, request):
        kind = "watch" if "watch" in request.query else "list"
        self.requests.append((kind, self._loop.time()))
        if kind == "watch" and len(self.requests) == 2:
            return web.Response(status=429, text="Too many requests", headers=self.headers)
        return await super()._handle(request)


async def check_a_throttled_watch(control_plane, space, tmp_path, told):
    """Refuse the first watch with a Retry-After of `told` seconds, or with none for 0."""
    arrived = anyio.Event()

    def changed(key, _):
        if key == "meanwhile":
            arrived.set()

    headers = {"Retry-After": str(told)} if told else {}
    with ThrottlingGateway(control_plane.kubeconfig, headers) as gateway:
        kubeconfig = edited(
            control_plane.kubeconfig,
            tmp_path / "throttled",
            user={"token": gateway.token},
            server=f"https://127.0.0.1:{gateway.port}",
        )
        async with (
            connect(lambda: find_target(kubeconfig, None)) as connection,
            anyio.create_task_group() as tasks,
        ):
            informer = Informer(connection.watches, space.path("configmaps"), {}, changed)
            tasks.start_soon(informer.run)
            with anyio.fail_after(60):
                await informer.wait_synced()
                space.create("configmaps", "meanwhile")
                await arrived.wait()
            tasks.cancel_scope.cancel()
    kinds, times = zip(*gateway.requests, strict=True)
    assert kinds == ("list", "watch", "watch")
    assert times[2] - times[1] >= told
