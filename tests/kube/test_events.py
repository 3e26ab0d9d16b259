import anyio
import pytest

from vknode.kube.connection import connect
from vknode.kube.events import Recorder, Subject
from vknode.kube.kubeconfig import find_target


def subject(name):
    return Subject("Node", "", name, uid=name, node=name)


class Sink(list):
    in_flight = 0

    async def create(self, path, event):
        self.append(event["message"])


async def drain(recorder):
    with anyio.move_on_after(1):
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
    assert sink == ["False"] * 500 + ["True"] * 500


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
        with anyio.fail_after(30):
            while len(events := api.events(name)) < 2:  # noqa: ASYNC110
                await anyio.sleep(0.05)
        tasks.cancel_scope.cancel()
    assert {event["message"]: event["count"] for event in events} == {"same": 3, "last": 1}
