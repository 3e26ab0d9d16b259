"""Limits on local storage, full disks, and what no process can be given."""

from tests.support.space import status_of, terminated
from tests.support.waiting import until


def test_a_pod_over_a_storage_limit_is_evicted_with_a_kubelets_message(host):
    def writer(path, limit=None, name="main"):
        limits = {"ephemeral-storage": limit} if limit else {}
        script = f"head -c 5000000 /dev/zero > {path}"
        mounts = [{"name": "v", "mountPath": "/v"}]
        return host.idler(script, name, volumeMounts=mounts, resources={"limits": limits})

    plain, limited = [{"name": "v"}], [{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}]
    host.run(writer("/v/f", "20Mi"), name="within", volumes=plain)
    host.run(writer("/v/f"), name="volume", volumes=limited)
    host.run(writer("/v/f", "2Mi"), name="pod", volumes=plain)
    host.run(writer("/f", "1Mi"), writer("/f", "1Gi", "roomy"), name="container", volumes=plain)
    for name, message in {
        "volume": 'Usage of EmptyDir volume "v" exceeds the limit "1Mi". ',
        "pod": "Pod ephemeral local storage usage exceeds the total limit of containers 2Mi. ",
        "container": 'Container main exceeded its local ephemeral storage limit "1Mi". ',
    }.items():
        pod = host.space.wait_phase("Failed", name, timeout=60)
        assert (pod["status"]["reason"], pod["status"]["message"]) == ("Evicted", message)
        assert status_of(pod)["restartCount"] == 0
    assert host.space.pod("within")["status"]["phase"] == "Running"
    until(lambda: len(list(host.state.glob("pods/*/volumes/v"))) == 1, "the room to be freed")
    until(lambda: not list(host.state.glob("processes/*/root/f")), "the containers' files to go")
    until(lambda: len(host.space.events("Evicted")) == 3, "the Events")
    assert not host.space.events("FieldsIgnored")


def test_a_variable_with_a_nul_byte_is_named_and_its_value_is_not(host):
    host.space.create("secrets", "s", stringData={"BINARY": "hush\0hush"})
    host.run(host.sh("true", envFrom=[{"secretRef": {"name": "s"}}]), restartPolicy="Never")
    end = terminated(host.space.wait_phase("Failed"))
    assert (end["reason"], "BINARY" in end["message"]) == ("StartError", True)
    assert "hush" not in end["message"] + host.agent.output
