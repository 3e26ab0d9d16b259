"""What each release has stored, byte for byte. A case may be added here, and never changed."""

import hashlib
import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from vknode import Ended, FatalError, File, LogOptions, Settings, plan
from vknode.contract.run import parse_key, pod_stem
from vknode.dev.control_plane.cluster_directory import ClusterDirectory
from vknode.dev.kept_nodes import KeptNodes, read_kept_nodes
from vknode.dev.stand_in import Diversions
from vknode.host.container import HostContainer
from vknode.host.logs import read_log
from vknode.kube.kubeconfig import Target
from vknode.node import patch
from vknode.node.lease.claim import Claim
from vknode.node.lease.duplicates import DuplicateAgentDetector
from vknode.node.lease.handover import Handover
from vknode.pods import roster
from vknode.pods.checkpoint import Checkpoint, Stage, read_checkpoint
from vknode.providers.cluster.outbound import patch_for
from vknode.providers.cluster.records import FINALIZER, records_for
from vknode.providers.docker.pull_records import PullRecords
from vknode.providers.slurm.formats.pod_file import pod_from
from vknode.providers.slurm.login.images import ConvertedImages
from vknode.providers.slurm.site.directory import JobDirectory
from vknode.providers.slurm.states import state_of
from vknode.services import endpoints
from vknode.system.state_directory import StateDirectory

OWNER = '{"version": 1, "cluster": "c", "node": "n", "provider": "p"}'


def test_keys_of_version_1():
    assert pod_stem("cluster", "node", "uid") == "vk1-a3b89e736b-17b788a70eeccbdc"
    assert parse_key("vk1-a3b89e736b-17b788a70eeccbdc-3-1-4").container == (1, 4)


def test_a_nodes_record_of_version_1_with_an_address_type():
    record = (
        '{"version":1,"labels":[],"annotations":[],"capacity":[],"conditions":[],'
        '"addresses":["ExternalIP"]}'
    )
    node = {"metadata": {"annotations": {"vknode/managed": record}}}
    assert patch._managed(node)["addresses"] == ["ExternalIP"]


def test_a_roster_of_version_1():
    lease = {"metadata": {"annotations": {"vknode/nodes": '{"version":1,"names":["a","b"]}'}}}
    assert roster.names_in(lease) == {"a", "b"}
    settings = Settings(manage_nodes="pool=fake")
    name = plan.Plan(settings, None, plan.provider_spec(None, settings)).roster
    assert name == "vknode-roster-12e7723a6d12b149"


def test_a_pods_record_of_version_1():
    message = (
        '{"version":1,"key":"k","attempt":2,"handle":"7","ran":1,"streak":2,"not_before":5,'
        '"previous":""}'
    )
    current = {"type": "vknode/Run", "status": "True", "reason": "Started", "message": message}
    record = read_checkpoint({"status": {"conditions": [current]}})
    assert record == Checkpoint(Stage.STARTED, 2, "7", 1, 2, 5, "")
    assert record.condition("k") == current


def test_a_leases_rank_of_version_1():
    annotations = {"vknode/agent": '{"version": 1, "rank": 9000000000000000}'}
    lease = {"metadata": {"annotations": annotations}, "spec": {"renewTime": "then"}}
    detector = DuplicateAgentDetector("n")
    detector.inspect(lease)
    ours = detector.signed(lease)["metadata"]["annotations"]["vknode/agent"]
    assert json.loads(ours) == {"version": 1, "rank": 9000000000000001}


async def test_a_leases_instance_of_version_1():
    stored = {"vknode/instance": '{"version": 1, "id": "abc", "duration": 25}'}
    lease = {"metadata": {}, "spec": {"leaseDurationSeconds": 25}}
    assert Handover("abc", lambda: None).signed(lease)["metadata"]["annotations"] == stored
    other = Handover("xyz", lambda: None)
    other.inspect({"metadata": {"annotations": stored}}, renewed_by_another=True)
    assert other.deadline == 25


async def test_a_leases_renewal_of_version_1():
    stored = {"vknode/renewal": '{"version": 1, "time": "then"}'}
    lease = {"metadata": {}, "spec": {"renewTime": "then", "leaseDurationSeconds": 25}}
    claim = Claim("abc", lambda: None, None, None)
    assert stored.items() <= claim.signed(lease)["metadata"]["annotations"].items()
    claim.inspect(lease | {"metadata": {"annotations": stored}}, renewed_by_another=True)


@pytest.mark.parametrize(
    ("elect", "instance"), [(False, "49970f9fedf3cbdb"), (True, "0c898a21fbc997ee")]
)
def test_instance_ids_of_version_1(monkeypatch, elect, instance):
    monkeypatch.setattr(plan, "gethostname", lambda: "h")
    settings = Settings(node_name="n", state_dir="/state", leader_elect=elect)
    target = Target("c", {}, {}, namespace="ns")
    assert plan.Plan(settings, target, plan.provider_spec(None, settings)).instance == instance


def test_a_state_directory_of_version_1(tmp_path):
    (tmp_path / "owner.json").write_text(OWNER)
    directory = StateDirectory(tmp_path, cluster="c", node="n", provider="p")
    assert directory.claim() == tmp_path
    directory.release()


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        (OWNER.replace('"c"', '"other"'), "another cluster, other"),
        (OWNER.replace('"p"', '"other"'), "another provider, other"),
        (OWNER.replace("1", "2"), "a later release"),
        (OWNER[:9], "owner.json cannot be read"),
    ],
)
def test_a_state_directory_that_is_not_ours_is_refused_and_left_as_it_is(tmp_path, theirs, cause):
    (tmp_path / "owner.json").write_text(theirs)
    with pytest.raises(FatalError, match=f"{cause}.*--state-dir"):
        StateDirectory(tmp_path, cluster="c", node="n", provider="p").claim()
    assert [file.read_text() for file in tmp_path.iterdir()] == [theirs]


@pytest.mark.real_time
async def test_a_process_directory_of_version_1(tmp_path):
    (tmp_path / "status.json").write_text(
        '{"version": 1, "shim": 10, "started_at": 1.0, "pid": 11, "spawned_at": 1.5,'
        ' "exit_code": 7, "finished_at": 3.0}'
    )
    (tmp_path / "log.4").write_bytes(bytes.fromhex("0000000077359400 02 00000003") + b"hi\n")
    began, wrote, ended = (datetime.fromtimestamp(seconds, UTC) for seconds in (1, 2, 3))
    container = HostContainer(tmp_path)
    assert container.state() == Ended(
        exit_code=7, started_at=began, finished_at=ended, handle=tmp_path.name
    )
    ((stream, chunk),) = [piece async for piece in read_log(container, LogOptions())]
    assert (stream, chunk.data, chunk.time) == (2, b"hi\n", wrote)


def test_a_remote_pods_images_of_version_1():
    def desired(image):
        spec = {"containers": [{"name": "main", "image": image}]}
        return {"metadata": {"labels": {}, "annotations": {}}, "spec": spec}

    current = {"metadata": {"uid": "u", "annotations": {"vknode/images": '{"main": "old"}'}}}
    assert patch_for(current, desired("old")) is None
    assert patch_for(current, desired("new"))["spec"] == desired("new")["spec"]


def test_a_remote_pods_copied_keys_and_finalizer_of_version_1():
    stored = '{"version": 1, "labels": ["a"], "annotations": ["b"]}'
    metadata = {"namespace": "n", "name": "p", "labels": {"a": ""}, "annotations": {"b": ""}}
    assert records_for({"metadata": metadata})["vknode/copied"] == stored
    metadata |= {"uid": "u", "annotations": {"b": "", "vknode/copied": stored}}
    desired = {"metadata": {"labels": {}, "annotations": {}}, "spec": {}}
    patch = patch_for({"metadata": metadata}, desired)["metadata"]
    assert patch == {"uid": "u", "labels": {"a": None}, "annotations": {"b": None}}
    assert FINALIZER == "vknode/unpublished-end"


def test_a_slurm_jobs_pod_of_version_1(tmp_path):
    (tmp_path / "pod.json").write_text(
        '{"version": 1, "manifest": {"metadata": {"namespace": "n", "name": "p", "uid": "u"},'
        ' "spec": {"containers": [{"name": "main", "image": "i"}]}}, "address": "address-of-u",'
        ' "hostname": "p", "domain": "cluster.local", "images": null, "containers": {"main":'
        ' {"command": ["c"], "args": [], "env": {"IP": "address-of-u"}, "requests": {},'
        ' "limits": {}, "mounts": [{"volume": "v", "path": "/v", "sub_path": "",'
        ' "read_only": true}]}}, "volumes": {"v": {"kind": "secret", "source": {},'
        ' "files": {"f": ["aGk=", 256]}}}}'
    )
    pod = pod_from(JobDirectory(tmp_path).load("pod.json"), ["10.0.0.1"])
    assert (pod.container("main").env, pod.container("main").mounts[0].path) == (
        {"IP": "10.0.0.1"},
        "/v",
    )
    assert pod.volumes["v"].files == {"f": File(data=b"hi", mode=0o400)}


def test_an_endpoint_slice_of_version_1():
    labels = {"endpointslice.kubernetes.io/managed-by": "vknode", "vknode/version": "1"}
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u"}
    assert endpoints.pod_of({"metadata": {"labels": labels, "ownerReferences": [owner]}}) == "u"


def test_a_slurm_jobs_state_of_version_1(tmp_path):
    common = (
        '"kind": "Ended", "image_id": "", "addresses": [], "restarts": 0, "previous": null,'
        ' "reason": "", "message": "", "preempted": false, "failure": "", "started_at": null'
    )
    (tmp_path / "state.json").write_text(
        '{"version": 1, "final": true, "interrupted": false, "events": [], "usage": {}, "state": {'
        f'{common}, "handle": "", "exit_code": null, "finished_at": null, "containers": {{"main":'
        f' {{{common}, "handle": "vk1-a-b-0-0-0", "exit_code": 3, "containers": {{}},'
        ' "finished_at": "1970-01-01T00:00:01+00:00"}}}}'
    )
    job = {"id": "7", "state": "", "live": False, "stopped": False, "output": ""}
    ended = state_of(job | {"runner": JobDirectory(tmp_path).load("state.json")})
    main = ended.containers["main"]
    assert (ended.failure, main.exit_code, main.handle) == ("", 3, "7-0-0")


def test_a_converted_image_of_version_1(tmp_path):
    (directory := tmp_path / "images/b-1-76a5b76f239e2f8e4dda").mkdir(parents=True)
    latest = {"version": 1, "path": str(tmp_path), "config": {"Cmd": ["sh"]}, "checked": 1.0}
    (directory / "latest.json").write_text(json.dumps(latest))
    assert ConvertedImages(tmp_path).find("docker://a/b:1", [["user", "password"]], None) == latest


@pytest.mark.real_time
async def test_pull_records_of_version_1(tmp_path):
    login = {"username": "me", "password": "pw"}
    digest = hashlib.sha256(b'{"password": "pw", "username": "me"}').hexdigest()
    stored = {"version": 1, "images": {"id": {"r": [digest]}}, "pending": ["p"]}
    (tmp_path / "pulls.json").write_text(json.dumps(stored))
    records = PullRecords(SimpleNamespace(state_dir=tmp_path))
    assert await records.allow("id", "r", ["r"], [login])
    assert not await records.allow("id", "r", ["r"], [])
    assert not await records.allow("other", "p", ["p"], [])


def test_a_cluster_directory_of_version_1(tmp_path):
    stored = {"version": 1, "port": 20443, "kubernetes": "1.34"}
    (tmp_path / "cluster.json").write_text(json.dumps(stored))
    directory = ClusterDirectory(tmp_path)
    assert (directory.read().kubernetes_version, directory.begin_run("1.34")) == ("1.34", 20443)
    assert json.loads((tmp_path / "cluster.json").read_text()) == stored


def test_the_nodes_of_a_kept_cluster_of_version_1(tmp_path):
    (tmp_path / "nodes.json").write_text('{"version": 1, "names": ["a"], "loaded": true}')
    assert read_kept_nodes(tmp_path) == KeptNodes(["a"], loaded=True)


def test_an_api_service_that_is_passed_over_of_version_1(tmp_path):
    (tmp_path / "ca.crt").touch()
    record = '{"version": 1, "service": {"namespace": "a", "name": "b"}, "caBundle": null}'
    api_service = {
        "metadata": {"annotations": {"vknode/passed-over": record}},
        "spec": {"service": {"namespace": "kube-system", "name": "vknode-stand-in"}},
    }
    assert Diversions(None, tmp_path).service_of(api_service) == "a/b"
