"""Listening, and keeping the server's certificates current."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from vknode.concurrency.supervise import supervise
from vknode.connections import Connections, connection_budget
from vknode.errors import FatalError, explain
from vknode.kube.client import Client
from vknode.kubelet_api.auth import Authorizer
from vknode.kubelet_api.csr import rotate_certificate
from vknode.kubelet_api.routes import Directory, Routes
from vknode.kubelet_api.tls import Tls, TlsOptions
from vknode.provider_client import ProviderClient, Unsupported

log = structlog.get_logger()

_KEEP_ALIVE = 90
_LINE_LIMIT = 1024 * 1024  # a command travels in the query
_PATH_LIMIT = 1024
_SHUTDOWN_DEADLINE = 0.3
_LARGE_CLUSTER = 5000


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    tls: TlsOptions
    addresses: Sequence[str]
    """The IP addresses that the nodes advertise."""
    idle_timeout: float


@contextmanager
def bind(hosts: Sequence[str], port: int) -> Iterator[tuple[list[socket.socket], int]]:
    """Listening sockets, and their port. A host that is not this machine's is skipped."""
    with ExitStack() as stack:
        sockets = []
        for host in hosts:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = stack.enter_context(socket.create_server((host, port), family=family))
                sockets.append(listener)
                port = listener.getsockname()[1]
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    problem = f"cannot listen on {host}:{port} ({error.strerror})"
                    raise FatalError(f"{problem}: choose another --kubelet-port") from error
                hint = "logs and exec will fail unless --kubelet-address is one that leads here"
                log.warning("kubelet_api.not_our_address", address=host, hint=hint)
        yield sockets, port


async def serve_kubelet_api(
    sockets: Sequence[socket.socket],
    options: ServerOptions,
    client: Client,
    provider: ProviderClient,
    pods: Directory,
) -> None:
    node = provider.spec.first_node
    tls = Tls(options.tls, node, options.addresses)
    handlers: set[asyncio.Task[Any]] = set()
    connections = Connections(connection_budget())
    app = web.Application(middlewares=[web.middleware(partial(_handle, handlers, connections))])
    authorizer = Authorizer(client, len(provider.spec.node_names) or _LARGE_CLUSTER)
    app.add_routes(Routes(authorizer, provider, pods, connections, options.idle_timeout).table())
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        keepalive_timeout=_KEEP_ALIVE,
        max_line_size=_LINE_LIMIT,
        shutdown_timeout=0.05,
    )
    await runner.setup()
    assert runner.server
    runner.server.request_handler = partial(_reject_long_paths, runner.server.request_handler)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "client CA", partial(tls.reload_client_ca, client))
            signed = partial(rotate_certificate, client, node, options.addresses, tls.use)
            renew = signed if options.tls.rotate else tls.reload_certificate
            tasks.start_soon(supervise, "certificate", renew)
            await tls.client_ca_attempted.wait()  # until then, callers wait in the sockets' queues
            for listener in sockets:
                tasks.start_soon(connections.serve, listener, runner.server, tls.context)
                host, port = listener.getsockname()[:2]
                log.info("kubelet_api.listening", host=host, port=port)
    finally:
        for listener in sockets:
            listener.close()
        with anyio.move_on_after(2 * _SHUTDOWN_DEADLINE, shield=True):
            for handler in handlers:
                handler.cancel()
            if handlers:
                await asyncio.wait(handlers, timeout=_SHUTDOWN_DEADLINE)
            await runner.cleanup()


async def _reject_long_paths(
    route: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], request: web.BaseRequest
) -> web.StreamResponse:
    """Routing comes before authentication, and its time is quadratic in the path's length."""
    if len(request.rel_url.raw_path) > _PATH_LIMIT:
        raise web.HTTPRequestURITooLong
    return await route(request)


async def _handle(
    handlers: set[asyncio.Task[Any]],
    connections: Connections,
    request: web.Request,
    handler: Handler,
) -> web.StreamResponse:
    task = asyncio.current_task()
    assert task
    handlers.add(task)
    try:
        with connections.in_use(request.transport):
            return await handler(request)
    except web.HTTPException:
        raise
    except Unsupported as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    except Exception as error:
        log.warning("kubelet_api.request_failed", path=request.path, error=explain(error))
        raise web.HTTPInternalServerError(text=explain(error)) from None
    finally:
        handlers.discard(task)
