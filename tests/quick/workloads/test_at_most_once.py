import subprocess

from tests.support.api import condition
from tests.support.waiting import until
from vknode.contract.run import pod_stem


def test_a_pod_that_has_run_unseen_is_not_run_again_when_the_state_directory_is_lost(process):
    space, file = process.space, process.directory / "runs"
    process.start()
    # The pod kills the agent, which by then has written only the record of its start.
    script = f"kill -9 {process.agent.pid}; echo run >> {file}"
    process.run(process.sh(script), restartPolicy="Never")
    until(lambda: process.agent.poll() is not None and file.exists(), "the run")
    until(lambda: not process.processes(), "its end")
    assert condition(space.pod(), "vknode/Run")
    subprocess.run(["rm", "-rf", process.state], stderr=subprocess.DEVNULL)  # all but a tmpfs
    assert not (process.state / "owner.json").exists()
    process.start()
    space.wait_phase("Failed")
    assert file.read_text() == "run\n"


def test_a_pod_that_is_deleted_between_its_directory_and_its_start_leaves_nothing(api, process):
    space = process.space
    process.start()
    missing = [{"name": "v", "configMap": {"name": "missing"}}]
    mounts = [{"name": "v", "mountPath": "/v"}]
    pod = process.run(process.idler(volumeMounts=mounts), volumes=missing)
    until(lambda: space.events("FailedMount"), "the pod to wait")
    cluster = api.get("/api/v1/namespaces/default/services/kubernetes")["metadata"]["uid"]
    key = f"{pod_stem(cluster, space.name, pod['metadata']['uid'])}-0"
    (process.state / "pods" / key).mkdir()  # as by an agent that died before its record
    space.delete()
    space.wait_gone()
    assert list(process.state.glob("pods/*")) == []
