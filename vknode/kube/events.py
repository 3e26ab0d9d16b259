"""Recording Events without ever holding up the caller.

Identical Events raise a count. Each object, and each container, may send a burst of 25, then one
per five minutes. Events are best-effort: one that finds the queue full, or fails three times, is
dropped. They wait while the client is busy with other writes, and half of the queue is kept for
warnings.
"""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import anyio

from vknode import clock
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.objects import Object
from vknode.telemetry.failures import FailureLog
from vknode.values import timestamp

_QUEUE_LIMIT = 1000
_REMEMBERED_OBJECTS = 1024
_BURST = 25
_REFILL = 300
_RETRY_DELAYS = (1, 5)
_BUSY_REQUESTS, _BUSY_POLL_INTERVAL = 2, 0.2


@dataclass(frozen=True)
class Subject:
    """The object that an Event is about."""

    kind: str
    namespace: str
    name: str
    uid: str
    node: str
    field_path: str = ""
    """The container, as in `spec.containers{main}`."""


@dataclass
class _History:
    refilled: float
    tokens: float = _BURST
    events: dict[tuple[str, str], Object] = field(default_factory=dict)

    def take_token(self, now: float) -> bool:
        self.tokens = min(_BURST, self.tokens + (now - self.refilled) / _REFILL)
        self.refilled = now
        taken = self.tokens >= 1
        self.tokens -= taken
        return taken


class Recorder:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._queue: deque[Object] = deque()
        self._queued = Notifier()
        self._histories: OrderedDict[Subject, _History] = OrderedDict()

    def record(self, subject: Subject, reason: str, message: str, *, warning: bool = False) -> None:
        if len(self._queue) >= (_QUEUE_LIMIT if warning else _QUEUE_LIMIT // 2):
            return
        now = clock.monotonic()
        history = self._histories.setdefault(subject, _History(now))
        self._histories.move_to_end(subject)
        if len(self._histories) > _REMEMBERED_OBJECTS:
            self._histories.popitem(last=False)
        if not history.take_token(now):
            return
        moment = timestamp(clock.now())
        event = history.events.pop((reason, message), None)
        event = event or _new_event(subject, reason, message, warning, moment)
        event = event | {"count": event["count"] + 1, "lastTimestamp": moment}
        history.events[reason, message] = event
        if len(history.events) > _BURST:
            del history.events[next(iter(history.events))]
        self._queue.append(event)
        self._queued.notify()

    async def run(self) -> None:
        failures, queued = FailureLog("event.write"), Changes(self._queued)
        while True:
            while not self._queue:
                await queued.wait()
            while self._client.in_flight > _BUSY_REQUESTS:  # noqa: ASYNC110 (lets a whole burst pass)
                await anyio.sleep(_BUSY_POLL_INTERVAL)
            event = self._queue.popleft()
            for delay in (0, *_RETRY_DELAYS):
                await anyio.sleep(delay)
                try:
                    await self._write(event)
                    failures.succeeded()
                    break
                except ApiError as error:
                    failures.failed(str(error))
                    if 400 <= error.code < 500:
                        break

    async def _write(self, event: Object) -> None:
        path = f"/api/v1/namespaces/{event['metadata']['namespace']}/events"
        if event["count"] > 1:
            try:
                patch = {key: event[key] for key in ("count", "lastTimestamp")}
                await self._client.patch(f"{path}/{event['metadata']['name']}", patch)
                return
            except NotFound:
                pass  # it has expired, or was dropped
        await self._client.create(path, event)


def _new_event(subject: Subject, reason: str, message: str, warning: bool, moment: str) -> Object:
    return {
        "metadata": {
            "name": f"{subject.name[:230].rstrip('.-')}.{time.time_ns():x}",
            "namespace": subject.namespace or "default",
        },
        "involvedObject": {
            "apiVersion": "v1",
            "kind": subject.kind,
            "namespace": subject.namespace,
            "name": subject.name,
            "uid": subject.uid,
            "fieldPath": subject.field_path,
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "vknode", "host": subject.node},
        "firstTimestamp": moment,
        "count": 0,
    }
