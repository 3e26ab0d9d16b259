"""What the aggregated APIs of `dev` share: a server on loopback for the API server alone."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from aiohttp import web

from vknode.dev.control_plane.ports import LOOPBACK

API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"

# A request that is under way must not hold up the exit.
_REQUEST_GRACE = 0.05
_CLEAN_UP_DEADLINE = 0.3


def tls_for_api_server_only(directory: Path) -> ssl.SSLContext:
    """Return a server's TLS settings, with the keys in the control plane's `directory`."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(directory / "server.crt", directory / "server.key")
    tls.load_verify_locations(directory / "front-proxy.crt")
    tls.verify_mode = ssl.CERT_REQUIRED
    return tls


@asynccontextmanager
async def serving(app: web.Application, tls: ssl.SSLContext) -> AsyncIterator[int]:
    """Serve an application during the block, and give its port."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_REQUEST_GRACE)
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, 0, ssl_context=tls).start()
        _, port = runner.addresses[0]
        yield port
    finally:
        with anyio.move_on_after(_CLEAN_UP_DEADLINE, shield=True):
            await runner.cleanup()


def failure(code: int, reason: str, message: str) -> web.Response:
    """Return an error as a Status, which kubectl knows how to show."""
    status = {
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    }
    return web.json_response(status, status=code)
