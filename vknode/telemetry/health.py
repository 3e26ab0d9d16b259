"""The plain HTTP server for the agent's own probes, and for Prometheus.

It serves `/healthz`, `/readyz` and `/metrics` to anybody. The metrics are declared in `metrics.py`.
The server that speaks for the nodes, with TLS and authorization, is in `kubelet_api/`.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from http import HTTPStatus

import anyio
import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from vknode.errors import FatalError, ungrouped
from vknode.system.connections import Connections
from vknode.telemetry.metrics import REGISTRY, TASKS

log = structlog.get_logger()

_CONNECTION_BUDGET = 64
_SHUTDOWN_TIMEOUT = 0.1


def metrics_response(collector: Collector = REGISTRY) -> web.Response:
    """Answer a scrape with a collector's metrics, which by default are the agent's own."""
    TASKS.set(len(asyncio.all_tasks()))
    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
    return web.Response(body=generate_latest(collector), headers=headers)


@asynccontextmanager
async def health_server(
    address: tuple[str, int] | None, problems: Callable[[], list[str]]
) -> AsyncIterator[None]:
    """Serve on `address`, if there is one. The agent is ready while `problems()` is empty."""
    app = _application(problems)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT)
    await runner.setup()
    assert runner.server
    connections = Connections(_CONNECTION_BUDGET)
    try:
        with ExitStack() as stack, ungrouped():
            listeners = await _listen(*address) if address else []
            for listener in listeners:
                stack.enter_context(listener)
            async with anyio.create_task_group() as tasks:
                for listener in listeners:
                    tasks.start_soon(connections.serve, listener, runner.server)
                yield
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


def _application(problems: Callable[[], list[str]]) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        # A restart cures a stuck event loop, but neither a dead API server nor a dead back end.
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        found = problems()
        if not found:
            return web.Response(text="ok\n")
        return web.Response(text="\n".join(found) + "\n", status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def metrics(_: web.Request) -> web.Response:
        return metrics_response()

    app = web.Application()
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/metrics", metrics)
    return app


async def _listen(host: str, port: int) -> list[socket.socket]:
    """Listen on each address of `host`, or on all of this machine's if `host` is empty."""
    loop = asyncio.get_running_loop()
    try:
        server = await loop.create_server(asyncio.Protocol, host or None, port, start_serving=False)
    except OSError as error:
        raise FatalError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another --metrics-addr"
        ) from error
    # asyncio only resolves the host and binds. `Connections` does the accepting, within its budget.
    with closing(server):
        listeners = [bound.dup() for bound in server.sockets]
    for listener in listeners:
        listener.listen()
    bound_port = listeners[0].getsockname()[1]
    log.info("health.listening", host=host, port=bound_port)
    return listeners
