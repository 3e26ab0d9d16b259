"""The agent's connection to one cluster: four clients, and credentials that are kept fresh.

Each client (`client.py`) has its own pool of connections and its own limit on requests, so that a
burst of one kind of request cannot delay another kind. They share one set of credentials, which a
task here loads again before they expire, and whenever the server refuses them.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Broadcast, Changes, Notifier
from vknode.errors import ConfigError, explain, ungrouped
from vknode.kube.client import Client
from vknode.kube.credentials import Credentials, load_credentials
from vknode.kube.kubeconfig import Target
from vknode.telemetry.failures import FailureLog

REQUEST_DEADLINE = 10.0
_LEAST_RELOAD_INTERVAL = 1
_RELOAD_RETRY_DELAYS = (1, 60)  # the first and the longest
_LEAST_RECONNECT_INTERVAL = 1
_PAUSE_FOR_HEARTBEATS = 1


@dataclass
class Connection:
    """A connection has a client for each kind of request, so that no kind blocks another.

    Requests and watches wait for as long as a `Retry-After` says. The others keep their deadline:
    a lease would expire meanwhile, and a user is better served by the error.
    """

    heartbeats: Client
    """This client is for leases and other signs of life. Its timeouts lead to `reconnect`."""
    requests: Client
    watches: Client
    sessions: Client
    """This client is for what a user waits for, such as logs. A timeout replaces no connection."""
    _reconnected_at: float = -math.inf

    async def give_way_to_heartbeats(self) -> None:
        """Pause while heartbeats are late. Work that calls this then crawls, but never stops."""
        if self.heartbeats.is_behind:
            await anyio.sleep(_PAUSE_FOR_HEARTBEATS)

    def reconnect_throttled(self) -> None:
        """Reconnect, unless that was just done: in a fleet, every node sees the same failure."""
        if anyio.current_time() > self._reconnected_at + _LEAST_RECONNECT_INTERVAL:
            self.reconnect()

    def reconnect(self) -> None:
        """Replace the connections of every client but `sessions`, whose streams users are on."""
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

    with ungrouped():
        async with anyio.create_task_group() as tasks:
            new_client = partial(Client, target.server, credentials, unauthorized, tasks)
            connection: Connection = Connection(
                heartbeats=new_client(
                    max_in_flight=32,
                    deadline=heartbeat_deadline,
                    patient=False,
                    # A watch cannot tell a dead connection from an idle one, but a heartbeat can.
                    on_timeout=lambda: connection.reconnect(),
                ),
                requests=new_client(max_in_flight=16, deadline=REQUEST_DEADLINE, patient=True),
                watches=new_client(max_in_flight=4, deadline=REQUEST_DEADLINE, patient=True),
                sessions=new_client(
                    max_in_flight=4,
                    deadline=REQUEST_DEADLINE,
                    patient=False,
                    on_timeout=lambda: None,
                ),
            )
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
    original: Target,
    find_target: Callable[[], Target],
    credentials: Broadcast[Credentials],
    unauthorized: Notifier,
    connection: Connection,
) -> None:
    """Reload before expiry and after a 401. A failed reload leaves the old credentials in use."""
    failures = FailureLog("credentials.reload")
    backoff = Backoff(*_RELOAD_RETRY_DELAYS)
    rejections = Changes(unauthorized)
    delay = credentials.value.fresh_for
    while True:
        await rejections.wait(delay)
        try:
            target = find_target()
            if target.server != original.server:
                raise ConfigError(f"context {original.context!r} now names another server")
            fresh = await load_credentials(target)
        except Exception as error:
            failures.failed(explain(error))
            delay = backoff.delay()
        else:
            failures.succeeded()
            backoff.reset()
            delay = fresh.fresh_for
            old = credentials.value
            credentials.set(fresh)
            if fresh.tls != old.tls:
                connection.reconnect()
                connection.sessions.reconnect()
        # Even a stream of 401s must not run a credential plugin in a tight loop.
        await anyio.sleep(_LEAST_RELOAD_INTERVAL)
        delay -= _LEAST_RELOAD_INTERVAL
