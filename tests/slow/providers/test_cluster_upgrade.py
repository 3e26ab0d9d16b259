"""An upgrade of the cluster provider from earlier releases, under running pods."""

import json

from tests.support.releases import FIRST, SECOND, code_of, ran_the_node
from tests.support.remote import IDLE, Burst, sh
from tests.support.space import status_of
from tests.support.waiting import until
from vknode.providers.cluster.records import FINALIZER


def test_the_remote_pod_runs_on(api, name, space, remote, spawn_agent, start_agent, tmp_path):
    burst, config = Burst(remote, start_agent, name), tmp_path / "config.json"
    config.write_text(json.dumps({"kubeconfig": str(remote.kubeconfig)}))
    old = spawn_agent(code_of(FIRST), provider="cluster", provider_config=config)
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


def test_a_whole_copy_loses_its_unread_keys_and_a_pod_that_the_guards_refuse_stays(
    name, space, remote, spawn_agent, start_agent, tmp_path
):
    def identities():
        return {key: pod["metadata"]["uid"] for key, pod in burst.objects("pods").items()}

    burst = Burst(remote, start_agent, name)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"kubeconfig": str(remote.kubeconfig)}))
    old = spawn_agent(code_of(SECOND), provider="cluster", provider_config=config)
    space.create("secrets", "s", stringData={"read": "1", "unread": "2"})
    variable = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "read"}}}
    space.run(containers=sh(IDLE, env=[variable]))
    space.run("host", containers=sh(IDLE), hostPID=True)
    before = status_of(space.wait_ready())
    space.wait_reason("Refused", "host")  # by the remote's own node
    pods = identities()
    assert set(burst.objects("secrets")["s"]["data"]) == {"read", "unread"}
    old.terminate()
    assert old.wait(10) == 0

    burst.start()
    until(lambda: set(burst.objects("secrets")["s"]["data"]) == {"read"}, "the key to go")
    assert len(pods) == 2
    assert identities() == pods
    assert status_of(space.pod()) == before
    space.clear()
    until(lambda: not burst.objects("pods"), "the remote pods to go")
