"""A damaged `status.json` in the process provider's state directory."""

import json

import pytest

from tests.support.space import status_of, terminated
from tests.support.waiting import until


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
