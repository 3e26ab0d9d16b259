import gc
import weakref

import anyio
import pytest

from tests.support.waiting import until
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.events import Recorder, Subject
from vknode.kube.kubeconfig import find_target


def subject(name):
    return Subject("Node", "", name, uid=name, node=name)


class Sink(list):
    in_flight = 0

    async def create(self, path, event):
        self.append(event["message"])


class Store:
    """Keeps Events by name. Each of `faults` fails one creation, before or after it is stored."""

    in_flight = 0

    def __init__(self, *faults):
        self.events = {}
        self.faults = list(faults)

    async def create(self, path, event):
        fault = self.faults.pop(0) if self.faults else None
        if fault == "throttled":
            raise ApiError(429, "too many requests")
        if event["metadata"]["name"] in self.events:
            raise Conflict(409, "it exists")
        self.events[event["metadata"]["name"]] = event
        if fault == "answer lost":
            raise ApiError(0, "no answer")

    async def patch(self, path, patch):
        name = path.rpartition("/")[2]
        if name not in self.events:
            raise NotFound(404, "no such event")
        self.events[name] |= patch

    def counts(self):
        return [event["count"] for event in self.events.values()]


class Text(str):
    """A message that a weak reference can follow."""


async def drain(recorder, seconds=1):
    with anyio.move_on_after(seconds):
        await recorder.run()


async def test_an_object_gets_a_burst_of_25_and_then_one_every_five_minutes():
    recorder = Recorder(sink := Sink())
    for _ in range(2):
        for number in range(100):
            recorder.record(subject("a"), "Reason", f"{anyio.current_time()} {number}")
        await drain(recorder)
        await anyio.sleep(300)
    recorder.record(subject("b"), "Reason", "other")
    await drain(recorder)
    assert sink[24:] == ["0.0 24", "301.0 0", "other"]


async def test_events_wait_for_other_writes_and_a_full_queue_keeps_room_for_warnings():
    recorder = Recorder(sink := Sink())
    for number in range(3000):
        warning = number >= 1500
        recorder.record(subject(f"n{number}"), "Reason", str(warning), warning=warning)
    sink.in_flight = 10
    await drain(recorder)
    assert sink == []
    sink.in_flight = 0
    await drain(recorder)
    assert sink == ["False"] * 500 + ["True"] * 1500


@pytest.mark.parametrize("containers", [1100, 6000])
async def test_repeats_count_up_one_event_however_many_containers_there_are(containers):
    store = Store()
    recorder = Recorder(store)
    for _ in range(3):
        for number in range(containers):
            recorder.record(subject(f"n{number}"), "BackOff", "again", warning=True)
        await drain(recorder)
    assert store.counts() == [3] * containers


async def test_repeats_beyond_the_budget_are_counted_in_the_next_write():
    store = Store()
    recorder = Recorder(store)
    for _ in range(100):
        recorder.record(subject("a"), "BackOff", "again", warning=True)
        await drain(recorder)
    assert store.counts() == [25]
    await anyio.sleep(300)
    recorder.record(subject("a"), "BackOff", "again", warning=True)
    await drain(recorder)
    assert store.counts() == [101]


@pytest.mark.parametrize("flood_of_warnings", [False, True])
async def test_a_flood_of_one_type_leaves_the_budget_of_the_other(flood_of_warnings):
    sink = Sink()
    recorder = Recorder(sink)
    for number in range(100):
        recorder.record(subject("a"), "Reason", str(number), warning=flood_of_warnings)
    recorder.record(subject("a"), "Reason", "other type", warning=not flood_of_warnings)
    await drain(recorder)
    assert sink[24:] == ["24", "other type"]


@pytest.mark.parametrize("fault", ["throttled", "answer lost"])
async def test_a_failed_creation_ends_as_one_event_with_no_lasting_failure(fault, logs):
    store = Store(fault)
    recorder = Recorder(store)
    recorder.record(subject("a"), "Reason", "once")
    await drain(recorder, seconds=10)
    assert store.counts() == [1]
    assert logs.named("event.write_recovered")


async def test_an_object_that_has_been_quiet_for_hours_takes_no_memory():
    store = Store()
    recorder = Recorder(store)
    message = Text("once")
    reference = weakref.ref(message)
    recorder.record(subject("quiet"), "Reason", message)
    recorder.record(subject("busy"), "Reason", "hourly")
    await drain(recorder)
    for _ in range(3):
        await anyio.sleep(3600)
        recorder.record(subject("busy"), "Reason", "hourly")
        await drain(recorder)
    assert store.counts() == [1, 4]
    store.events.clear()
    del message
    gc.collect()
    assert reference() is None


def test_a_pod_that_is_gone_takes_no_memory_in_the_recorder(space, start_agent, monkeypatch):
    record = Recorder.record
    references = {}

    def followed(self, subject, reason, message, **options):
        text = Text(message)
        references[reason] = weakref.ref(text)
        record(self, subject, reason, text, **options)

    def is_remembered():
        gc.collect()
        return references["Started"]() is not None

    monkeypatch.setattr(Recorder, "record", followed)
    start_agent()
    space.run()
    until(lambda: space.events("Started"), "the pod's Event")
    assert is_remembered()
    space.delete()
    space.wait_gone()
    until(lambda: not is_remembered(), "the pod to be forgotten", 10)


@pytest.mark.real_time
async def test_identical_events_raise_a_count_on_a_real_server(control_plane, api, name):
    async with (
        connect(lambda: find_target(control_plane.kubeconfig, None)) as connection,
        anyio.create_task_group() as tasks,
    ):
        recorder = Recorder(connection.requests)
        tasks.start_soon(recorder.run)
        for message in ("same", "same", "same", "last"):
            recorder.record(subject(name), "Reason", message, warning=True)
            await anyio.sleep(0.05)  # so that a repeat finds its Event written, as a rule
        with anyio.fail_after(30):
            while len(events := api.events(name)) < 2:  # noqa: ASYNC110
                await anyio.sleep(0.05)
        tasks.cancel_scope.cancel()
    assert {event["message"]: event["count"] for event in events} == {"same": 3, "last": 1}
