"""Recording Events without ever holding up the caller.

Identical Events form a series, which is one object in the API server with a rising count. Each
object, and each container, has one budget of writes for Normal Events and another for Warnings: a
burst of 25, then one per five minutes. A repeat beyond the budget is still counted, and the next
write of its series carries the total.

An object's series and budgets are kept until the object is forgotten, or has been quiet for long
enough to have its whole budget back. So memory follows the objects that are live, and no number of
other objects can make a series start again.

Events are best-effort: one that finds the queue full, or fails three times, is dropped. They wait
while the client is busy with other writes.

Start reading at `Recorder.record`. The classes before it are what it keeps, from the inside out.
"""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from http import HTTPStatus

import anyio

from vknode.concurrency.broadcast import Changes, Notifier
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.objects import Object
from vknode.podspec.values import timestamp
from vknode.system import clock
from vknode.telemetry.failures import FailureLog

_BURST = 25
_REFILL_INTERVAL = 300
_QUIET_TIME = _BURST * _REFILL_INTERVAL
_SERIES_PER_HISTORY = 25
_ROOM_FOR_ANY_EVENT = 500
_SPARE_ROOM_FOR_WARNINGS = 500
_NAMESPACE_IS_GOING = "because it is being terminated"  # it takes no Events, which is no failure
_DELAYS_BEFORE_ATTEMPTS = (0, 1, 5)
_BUSY_REQUESTS = 2  # with more than these in flight, Events wait
_BUSY_POLL_INTERVAL = 0.2
_NAME_PREFIX_LIMIT = 230  # leaves room for the suffix in a name of 253 characters


@dataclass(frozen=True, slots=True)
class Subject:
    """A subject is the object that an Event is about."""

    kind: str
    namespace: str
    name: str
    uid: str
    node: str
    field_path: str = ""
    """For an Event about one container, this names it, as in `spec.containers{main}`."""


@dataclass(slots=True)
class _Series:
    """A series is one Event object, with a count of how often the same thing has happened."""

    subject: Subject
    type: str
    reason: str
    message: str
    first_timestamp: str
    last_timestamp: str = ""
    count: int = 0
    serial: int = field(default_factory=time.time_ns)
    """The serial makes the Event's name unique among those of its subject."""
    queued: bool = False
    may_exist: bool = False
    """This is set once a creation has been sent, whether or not its answer came."""

    @property
    def namespace(self) -> str:
        return self.subject.namespace or "default"  # a Node has no namespace

    @property
    def name(self) -> str:
        prefix = self.subject.name[:_NAME_PREFIX_LIMIT].rstrip(".-")
        return f"{prefix}.{self.serial:x}"

    def as_event(self) -> Object:
        return {
            "metadata": {"name": self.name, "namespace": self.namespace},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": self.subject.kind,
                "namespace": self.subject.namespace,
                "name": self.subject.name,
                "uid": self.subject.uid,
                "fieldPath": self.subject.field_path,
            },
            "type": self.type,
            "reason": self.reason,
            "message": self.message,
            "source": {"component": "vknode", "host": self.subject.node},
            "firstTimestamp": self.first_timestamp,
            "lastTimestamp": self.last_timestamp,
            "count": self.count,
        }


@dataclass(slots=True)
class _History:
    """A history is one object's or container's budget and latest series, for one type of Event."""

    refilled_at: float
    tokens: float = _BURST
    series: dict[tuple[str, str], _Series] = field(default_factory=dict)
    """The series are kept by reason and message. The one that happened longest ago is first."""

    def take_token(self, now: float) -> bool:
        """Spend one write of the budget, or return False if none is left."""
        earned = (now - self.refilled_at) / _REFILL_INTERVAL
        self.tokens = min(_BURST, self.tokens + earned)
        self.refilled_at = now
        if self.tokens < 1:
            return False
        self.tokens -= 1
        return True

    def count(self, series: _Series, moment: str) -> None:
        """Count one occurrence, and keep its series as the latest."""
        series.count += 1
        series.last_timestamp = moment
        key = (series.reason, series.message)
        self.series.pop(key, None)
        self.series[key] = series
        if len(self.series) > _SERIES_PER_HISTORY:
            oldest = next(iter(self.series))
            del self.series[oldest]


@dataclass(slots=True)
class _Remembered:
    """This is all that is kept about one object."""

    recorded_at: float
    histories: dict[tuple[str, str], _History] = field(default_factory=dict)
    """The histories are kept by container and type of Event."""


class Recorder:
    """The recorder takes Events from any task, and writes them one at a time while `run` runs."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._queue: deque[_Series] = deque()
        self._queued = Notifier()
        self._objects: OrderedDict[str, _Remembered] = OrderedDict()  # by UID, quietest first
        self._history_count = 0

    def record(self, subject: Subject, reason: str, message: str, *, warning: bool = False) -> None:
        """Count an Event, and queue a write of it if the queue and the subject's budget allow."""
        has_room = len(self._queue) < self._queue_limit(warning=warning)
        if not has_room and subject.uid not in self._objects:
            return
        now = clock.monotonic()
        moment = timestamp(clock.now())
        event_type = "Warning" if warning else "Normal"
        self._forget_quiet_objects(now)
        history = self._history_of(subject, event_type, now)
        series = history.series.get((reason, message))
        if series is None:
            series = _Series(subject, event_type, reason, message, moment)
        if has_room and not series.queued and history.take_token(now):
            series.queued = True
            self._queue.append(series)
            self._queued.notify()
        # A new series that will not be written must not push out one that has been.
        if series.queued or series.count:
            history.count(series, moment)

    def forget(self, uid: str) -> None:
        """Free what is kept about an object that is gone. Its queued Events are still written."""
        remembered = self._objects.pop(uid, None)
        if remembered:
            self._history_count -= len(remembered.histories)

    async def run(self) -> None:
        """Write queued Events until cancelled."""
        failures = FailureLog("event.write")
        queued = Changes(self._queued)
        while True:
            while not self._queue:
                await queued.wait()
            # Polling lets a whole burst of other writes pass, where a signal would cut into it.
            while self._client.in_flight > _BUSY_REQUESTS:  # noqa: ASYNC110
                await anyio.sleep(_BUSY_POLL_INTERVAL)
            await self._write_next(failures)

    def _queue_limit(self, *, warning: bool) -> int:
        """Return the length of the queue at which an Event of this type is no longer taken."""
        if warning:
            # The room for Warnings grows with the containers, since all can fail at the same time.
            return _ROOM_FOR_ANY_EVENT + _SPARE_ROOM_FOR_WARNINGS + self._history_count
        return _ROOM_FOR_ANY_EVENT

    def _forget_quiet_objects(self, now: float) -> None:
        while self._objects:
            uid, quietest = next(iter(self._objects.items()))
            if now - quietest.recorded_at < _QUIET_TIME:
                return
            self.forget(uid)

    def _history_of(self, subject: Subject, event_type: str, now: float) -> _History:
        """Return the history that an Event belongs to, and note that its object is not quiet."""
        remembered = self._objects.setdefault(subject.uid, _Remembered(now))
        remembered.recorded_at = now
        self._objects.move_to_end(subject.uid)
        key = (subject.field_path, event_type)
        if key not in remembered.histories:
            remembered.histories[key] = _History(now)
            self._history_count += 1
        return remembered.histories[key]

    async def _write_next(self, failures: FailureLog) -> None:
        """Take the first series off the queue, and try a few times to write it."""
        series = self._queue.popleft()
        series.queued = False
        for delay in _DELAYS_BEFORE_ATTEMPTS:
            await anyio.sleep(delay)
            try:
                await self._write(series)
            except ApiError as error:
                if _NAMESPACE_IS_GOING not in str(error):
                    failures.failed(str(error))
                if _is_final(error):
                    return
            else:
                failures.succeeded()
                return

    async def _write(self, series: _Series) -> None:
        """Update the count of a series' Event, or create the Event if there is none."""
        path = f"/api/v1/namespaces/{series.namespace}/events"
        if series.may_exist:
            patch = {"count": series.count, "lastTimestamp": series.last_timestamp}
            try:
                await self._client.patch(f"{path}/{series.name}", patch)
                return
            except NotFound:
                pass  # it has expired, or its creation failed
        series.may_exist = True  # even if the answer is lost
        await self._client.create(path, series.as_event())


def _is_final(error: ApiError) -> bool:
    """Say whether the server would refuse the same Event again."""
    if error.code == HTTPStatus.TOO_MANY_REQUESTS:
        return False
    return HTTPStatus.BAD_REQUEST <= error.code < HTTPStatus.INTERNAL_SERVER_ERROR
