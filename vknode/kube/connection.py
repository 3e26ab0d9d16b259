"""The link to one cluster: fresh credentials, and separate pools of connections."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.errors import ConfigError, explain, ungrouped
from vknode.kube.client import Client
from vknode.kube.credentials import Credentials, load_credentials
from vknode.kube.kubeconfig import Target
from vknode.telemetry.failures import FailureLog

REQUEST_DEADLINE = 10.0
_LEAST_RELOAD_INTERVAL = 1
_LEAST_RECONNECT_INTERVAL = 1


@dataclass
class Connection:
    """Separate clients, so that heartbeats, other requests and watches never block each other."""

    heartbeats: Client
    requests: Client
    watches: Client
    sessions: Client
    """For users' logs, exec and attach. A timeout in one does not replace the connections."""
    _reconnected_at: float = -math.inf

    def reconnect_throttled(self) -> None:
        """Reconnect, unless that was just done: in a fleet, every node sees the same failure."""
        if anyio.current_time() > self._reconnected_at + _LEAST_RECONNECT_INTERVAL:
            self.reconnect()

    def reconnect(self) -> None:
        self._reconnected_at = anyio.current_time()
        for client in (self.heartbeats, self.requests, self.watches):
            client.reconnect()


@asynccontextmanager
async def connect(
    find_target: Callable[[], Target], heartbeat_deadline: float = REQUEST_DEADLINE
) -> AsyncIterator[Connection]:
    """Prepare clients, without a request. `find_target` is called again to renew credentials."""
    target = find_target()
    try:
        credentials = Broadcast(await load_credentials(target))
    except Exception as error:
        raise ConfigError(f"--context {target.context!r}: {explain(error)}") from error
    unauthorized = Notifier()

    def client(tasks: TaskGroup, max_in_flight: int, deadline: float) -> Client:
        return Client(target.server, credentials, unauthorized, tasks, max_in_flight, deadline)

    with ungrouped():
        async with anyio.create_task_group() as tasks:
            connection = Connection(
                heartbeats=client(tasks, 32, heartbeat_deadline),
                requests=client(tasks, 16, REQUEST_DEADLINE),
                watches=client(tasks, 4, REQUEST_DEADLINE),
                sessions=client(tasks, 4, REQUEST_DEADLINE),
            )
            # A watch cannot tell a dead connection from an idle one, but a heartbeat times out.
            connection.heartbeats.on_timeout = connection.reconnect
            connection.sessions.on_timeout = lambda: None
            tasks.start_soon(
                _reload_credentials, target, find_target, credentials, unauthorized, connection
            )
            # The clients close last, so that a cancelled caller can still use them to clean up.
            async with (
                aclosing(connection.heartbeats),
                aclosing(connection.requests),
                aclosing(connection.watches),
                aclosing(connection.sessions),
            ):
                yield connection
            tasks.cancel_scope.cancel()


async def _reload_credentials(
    first: Target,
    find_target: Callable[[], Target],
    credentials: Broadcast[Credentials],
    unauthorized: Notifier,
    connection: Connection,
) -> None:
    """Reload before expiry and after a 401. A failed reload leaves the old credentials in use."""
    failures, backoff, rejected = (
        FailureLog("credentials.reload"),
        Backoff(1, 60),
        Changes(unauthorized),
    )
    delay = credentials.value.fresh_for
    while True:
        await rejected.wait(delay)
        try:
            if (target := find_target()).server != first.server:
                raise ConfigError(f"context {first.context!r} now names another server")
            fresh = await load_credentials(target)
        except Exception as error:
            failures.failed(explain(error))
            delay = backoff.delay()
        else:
            failures.succeeded()
            backoff.reset()
            delay, old = fresh.fresh_for, credentials.value
            credentials.set(fresh)
            if fresh.tls != old.tls:
                connection.reconnect()
                connection.sessions.reconnect()
        await anyio.sleep(_LEAST_RELOAD_INTERVAL)
        delay -= _LEAST_RELOAD_INTERVAL
