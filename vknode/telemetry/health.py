"""The plain HTTP server for probes and Prometheus."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from vknode.errors import FatalError
from vknode.telemetry.metrics import REGISTRY, TASKS

log = structlog.get_logger()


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
        TASKS.set(len(asyncio.all_tasks()))
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(REGISTRY), headers=headers)

    app = web.Application()
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (healthz, readyz, metrics))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        if address:
            await _listen(runner, *address)
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


async def _listen(runner: web.AppRunner, host: str, port: int) -> None:
    site = web.TCPSite(runner, host or None, port)
    try:
        await site.start()
    except OSError as error:
        raise FatalError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another --metrics-addr"
        ) from error
    log.info("health.listening", host=host, port=runner.addresses[0][1])
