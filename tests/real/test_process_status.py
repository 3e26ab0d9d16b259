"""A damaged `status.json` in the process provider's state directory."""

import json

import pytest

from tests.support.space import status_of, terminated
from tests.support.waiting import until
from vknode import Ended
from vknode.providers.process.container import Container

ENDED = {
    "version": 1,
    "shim": 10,
    "started_at": 1.0,
    "pid": 11,
    "spawned_at": 1.5,
    "exit_code": 7,
    "finished_at": 3.0,
}


def status_file(process, name):
    key = status_of(process.space.wait_ready(name))["containerID"].partition("//")[2]
    return process.state / "processes" / key / "status.json"


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        pytest.param(lambda old: json.dumps(old | {"started_at": "x"}), "started_at", id="a time"),
        pytest.param(lambda old: json.dumps(old | {"shim": "x"}), "shim", id="a PID"),
        pytest.param(lambda old: json.dumps(old)[:20], "not a JSON object", id="cut short"),
    ],
)
def test_a_bad_status_file_affects_only_its_own_pod(process, kubelet, damage, named):
    space, go = process.space, process.directory / "go"
    process.run(process.idler(), name="bad", restartPolicy="Never")
    script = f"until [ -e {go} ]; do sleep 0.1; done; exit 7"
    process.run(process.sh(script), name="good", restartPolicy="Never")
    bad, good = status_file(process, "bad"), status_file(process, "good")

    process.agent.kill()
    bad.write_text(damage(json.loads(bad.read_text())))
    go.touch()
    until(lambda: "exit_code" in good.read_text(), "the good pod's exit")
    process.start()

    assert terminated(space.wait_phase("Failed", "good"))["exitCode"] == 7
    assert space.pod("bad")["status"]["phase"] == "Running"
    assert kubelet(process.port).get("/stats/summary")[0] == 200
    space.delete("bad")
    space.wait_gone("bad")
    assert process.processes() == []
    (event,) = until(lambda: space.events("InvalidProcessStatus"), "the Event")
    assert (event["type"], event["count"], event["involvedObject"]["name"]) == ("Warning", 1, "bad")
    assert named in event["message"]


@pytest.mark.parametrize("value", ["x", -1, 1e300, float("nan"), True, []], ids=repr)
@pytest.mark.parametrize("field", sorted(ENDED.keys() - {"version"}))
def test_a_bad_field_is_named_and_the_others_are_used(tmp_path, field, value):
    (tmp_path / "status.json").write_text(json.dumps(ENDED | {"pid": None, field: value}))
    problems = []
    state = Container(tmp_path, problems.append).state()
    assert (type(state), state.exit_code) == (Ended, None if field == "exit_code" else 7)
    assert problems == [f"{tmp_path}/status.json has an invalid {field}"]


@pytest.mark.parametrize("content", [b"", b"{}", b"[]", b"null", b"\xff", b"[" * 10_000], ids=len)
def test_a_container_with_an_unreadable_file_is_not_gone_and_so_never_runs_again(tmp_path, content):
    (tmp_path / "status.json").write_bytes(content)
    state = Container(tmp_path).state()
    assert (type(state), state.exit_code) == (Ended, None)
