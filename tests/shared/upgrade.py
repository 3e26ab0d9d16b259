"""An upgrade from each earlier release, under running pods."""

import pytest

from tests.support.api import condition
from tests.support.releases import FIRST, SECOND, code_of, ran_the_node
from tests.support.space import status_of, terminated
from tests.support.waiting import until


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_pods_run_on_and_everything_that_was_stored_is_read(api, host, release):
    space, mounts = host.space, [{"name": "v", "mountPath": "/data"}]
    old = host.start(variables=code_of(release))
    space.create("configmaps", "c", data={"word": "old"})
    volumes = [{"name": "v", "configMap": {"name": "c"}}]
    host.run(host.idler("echo began", volumeMounts=mounts), volumes=volumes)
    waits = host.sh("until [ $(cat /data/word) = new ]; do sleep 0.1; done; exit 3")
    host.run(waits | {"volumeMounts": mounts}, name="job", volumes=volumes, restartPolicy="Never")
    host.run(host.sh("echo done"), name="done", restartPolicy="Never")
    space.wait_ready("job")
    space.wait_phase("Succeeded", "done")
    before = status_of(space.wait_ready())
    until(lambda: host.logs() == "began\n", "the first line")
    assert ran_the_node(api, space.name) == (release == FIRST)
    assert "providerID" not in api.node(space.name)["spec"]  # which only this release sets
    old.terminate()
    assert old.wait(10) == 0

    host.start({"full_resync_period": "1s"})
    api.patch(space.path("configmaps", "c"), {"data": {"word": "new"}})
    ended = space.wait_phase("Failed", "job")
    assert (terminated(ended)["exitCode"], status_of(ended)["restartCount"]) == (3, 0)
    until(lambda: host.kubectl("exec", "p", "--", "cat", "/data/word").stdout == b"new", "the edit")
    after = space.pod()
    assert condition(after)["status"] == "True"
    for key in ("containerID", "state", "restartCount"):
        assert status_of(after)[key] == before[key]
    assert (host.logs(), host.logs(pod="done")) == ("began\n", "done\n")
