"""The plain HTTP server for probes and Prometheus."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing

import anyio
import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from vknode.connections import Connections
from vknode.errors import FatalError, ungrouped
from vknode.telemetry.metrics import REGISTRY, TASKS

log = structlog.get_logger()

_CONNECTIONS = 64


def metrics_response(collector: Collector = REGISTRY) -> web.Response:
    TASKS.set(len(asyncio.all_tasks()))
    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    return web.Response(body=generate_latest(collector), headers=headers)


@asynccontextmanager
async def health_server(
    address: tuple[str, int] | None, problems: Callable[[], list[str]]
) -> AsyncIterator[None]:
    """Serve on `address`, if there is one. The agent is ready while `problems()` is empty."""

    async def healthz(_: web.Request) -> web.Response:
        # A restart cures a stuck event loop, but neither a dead API server nor a dead back end.
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        found = problems()
        return web.Response(text="\n".join(found or ["ok"]) + "\n", status=503 if found else 200)

    async def metrics(_: web.Request) -> web.Response:
        return metrics_response()

    app = web.Application()
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (healthz, readyz, metrics))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    assert runner.server
    connections = Connections(_CONNECTIONS)
    try:
        with ExitStack() as stack, ungrouped():
            listeners = [*map(stack.enter_context, await _listen(*address))] if address else []
            async with anyio.create_task_group() as tasks:
                for listener in listeners:
                    tasks.start_soon(connections.serve, listener, runner.server)
                yield
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


async def _listen(host: str, port: int) -> list[socket.socket]:
    """On each address of `host`, or on all of this machine's if it is empty."""
    try:
        server = await asyncio.get_running_loop().create_server(
            asyncio.Protocol, host or None, port, start_serving=False
        )
    except OSError as error:
        raise FatalError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another --metrics-addr"
        ) from error
    with closing(server):
        listeners = [bound.dup() for bound in server.sockets]
    for listener in listeners:
        listener.listen()
    log.info("health.listening", host=host, port=listeners[0].getsockname()[1])
    return listeners
