"""An upgrade of the cluster provider from the first release, under a running pod."""

import json

import pytest

from tests.support.releases import first_release, ran_the_node
from tests.support.remote import IDLE, Burst, sh
from tests.support.space import status_of
from tests.support.waiting import until
from vknode.providers.cluster.records import FINALIZER

pytestmark = pytest.mark.slow


def test_the_remote_pod_runs_on(api, name, space, remote, spawn_agent, start_agent, tmp_path):
    burst, config = Burst(remote, start_agent, name), tmp_path / "config.json"
    config.write_text(json.dumps({"kubeconfig": str(remote.kubeconfig)}))
    old = spawn_agent(first_release(), provider="cluster", provider_config=config)
    space.create("secrets", "s", stringData={"WORD": "kept"})
    space.run(containers=sh(f"echo $WORD; {IDLE}", envFrom=[{"secretRef": {"name": "s"}}]))
    before, there = status_of(space.wait_ready()), burst.pod()
    secrets = burst.objects("secrets")
    assert ran_the_node(api, name)
    old.terminate()
    assert old.wait(10) == 0

    burst.start()
    until(lambda: burst.pod()["metadata"].get("finalizers") == [FINALIZER], "its adoption")
    space.run("later", containers=sh("true"), restartPolicy="Never")
    space.wait_phase("Succeeded", "later")
    now = burst.objects("pods")[there["metadata"]["name"]]
    assert (now["metadata"]["uid"], status_of(now)) == (there["metadata"]["uid"], status_of(there))
    for key in ("containerID", "state", "restartCount"):
        assert status_of(space.pod())[key] == before[key]
    assert burst.objects("secrets")["s"]["data"] == secrets["s"]["data"]
    space.clear()
    until(lambda: not burst.objects("pods"), "the remote pods to go")
