"""The kubelet API's server: listening, keeping its certificates current, and stopping.

The port is bound early, by `bind`, because each Node advertises it. `serve_kubelet_api` accepts
connections on it later. A request passes through `_reject_long_paths` and `_handle`, and then goes
to its handler in `routes.py`. One server answers for all of the agent's nodes.
"""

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

from vknode.backend.client import Unsupported
from vknode.backend.hosted import HostedProvider
from vknode.concurrency.supervise import supervise
from vknode.errors import FatalError, explain
from vknode.kube.client import Client
from vknode.kubelet_api.auth import Authorizer
from vknode.kubelet_api.csr import CertificateRequests
from vknode.kubelet_api.distrust import Distrust
from vknode.kubelet_api.routes import Directory, Routes
from vknode.kubelet_api.tls import Tls, TlsOptions
from vknode.system.connections import Connections, connection_budget

log = structlog.get_logger()

_KEEP_ALIVE = 90
_LINE_LIMIT = 1024 * 1024  # a command travels in the query
_PATH_LIMIT = 1024
_SHUTDOWN_DEADLINE = 0.3
_AIOHTTP_SHUTDOWN_TIMEOUT = 0.05  # by then, the handlers have had their time
_LARGE_CLUSTER = 5000  # the nodes to make room for, when their number is not known at the start
_NOT_OUR_ADDRESS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """These are the settings that the kubelet API's server needs."""

    tls: TlsOptions
    signer: str
    """This signer is asked for the serving certificate, if `tls.rotate` is set."""
    addresses: Sequence[str]
    """These are the IP addresses that the nodes advertise, which the certificate must name."""
    idle_timeout: float
    """An exec, an attach or a port-forward ends after this many seconds without data."""


@contextmanager
def bind(hosts: Sequence[str], port: int) -> Iterator[tuple[list[socket.socket], int]]:
    """Listen on each host for the length of the block, and yield the sockets and their port.

    A host that is not this machine's is skipped. With port 0, the first socket chooses for all.
    """
    with ExitStack() as stack:
        sockets = []
        for host in hosts:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = stack.enter_context(socket.create_server((host, port), family=family))
                sockets.append(listener)
                port = listener.getsockname()[1]
            except OSError as error:
                if error.errno not in _NOT_OUR_ADDRESS:
                    problem = f"cannot listen on {host}:{port} ({error.strerror})"
                    raise FatalError(f"{problem}: choose another --kubelet-port") from error
                hint = "logs and exec will fail unless --kubelet-address is one that leads here"
                log.warning("kubelet_api.not_our_address", address=host, hint=hint)
        yield sockets, port


async def serve_kubelet_api(
    sockets: Sequence[socket.socket],
    options: ServerOptions,
    client: Client,
    provider: HostedProvider,
    pods: Directory,
    warn: Callable[[str, str], None],
) -> None:
    """Serve until cancelled. `warn` records a Warning on the Node, from a reason and a message."""
    node = provider.spec.first_node
    tls = Tls(options.tls, node, options.addresses)
    requests = CertificateRequests(client, node, options.addresses, options.signer)
    distrust = Distrust(options.tls, requests, warn)
    handlers: set[asyncio.Task[Any]] = set()
    connections = Connections(connection_budget())
    app = web.Application(middlewares=[web.middleware(partial(_handle, handlers, connections))])
    authorizer = Authorizer(client, len(provider.spec.node_names) or _LARGE_CLUSTER)
    app.add_routes(Routes(authorizer, provider, pods, connections, options.idle_timeout).table())
    runner = await _start_runner(app)
    assert runner.server
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "client CA", partial(tls.reload_client_ca, client))
            if options.tls.rotate:
                tasks.start_soon(supervise, "certificate", partial(requests.rotate, tls.use))
            else:
                tasks.start_soon(supervise, "certificate", tls.reload_certificate)
            await tls.client_ca_attempted.wait()  # until then, callers wait in the sockets' queues
            for listener in sockets:
                tasks.start_soon(
                    connections.serve, listener, runner.server, tls.context, distrust.notice
                )
                host, port = listener.getsockname()[:2]
                log.info("kubelet_api.listening", host=host, port=port)
    finally:
        for listener in sockets:
            listener.close()
        await _shut_down(runner, handlers)


async def _start_runner(app: web.Application) -> web.AppRunner:
    """Make an application ready for connections. The caller accepts them, and cleans up."""
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,  # so that a caller who leaves ends their exec or their logs
        keepalive_timeout=_KEEP_ALIVE,
        max_line_size=_LINE_LIMIT,
        shutdown_timeout=_AIOHTTP_SHUTDOWN_TIMEOUT,
    )
    await runner.setup()
    assert runner.server
    runner.server.request_handler = partial(_reject_long_paths, runner.server.request_handler)
    return runner


async def _shut_down(runner: web.AppRunner, handlers: set[asyncio.Task[Any]]) -> None:
    """Cancel the handlers first, so that they can tell their users why, and then disconnect."""
    with anyio.move_on_after(2 * _SHUTDOWN_DEADLINE, shield=True):
        for handler in handlers:
            handler.cancel()
        if handlers:
            await asyncio.wait(handlers, timeout=_SHUTDOWN_DEADLINE)
        await runner.cleanup()


async def _reject_long_paths(
    route: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], request: web.BaseRequest
) -> web.StreamResponse:
    """Refuse a long path before it is routed.

    Routing comes before authentication, and its time is quadratic in the path's length.
    """
    if len(request.rel_url.raw_path) > _PATH_LIMIT:
        raise web.HTTPRequestURITooLong
    return await route(request)


async def _handle(
    handlers: set[asyncio.Task[Any]],
    connections: Connections,
    request: web.Request,
    handler: Handler,
) -> web.StreamResponse:
    """Run a route's handler as one of `handlers`, and turn whatever it raises into a response."""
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
