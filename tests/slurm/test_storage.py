"""Where a pod's files are, and which of the site's files and devices it gets."""

import pytest

from tests.support.site.system import UID
from tests.support.space import terminated, waiting
from tests.support.waiting import until

NEVER = {"restartPolicy": "Never"}
IN_MEMORY = {"emptyDir": {"medium": "Memory"}}
MARKS = {"in-root", "in-tmp", "in-volume"}
MARK = "touch /in-root /tmp/in-tmp /v/in-volume; echo marked"
# Kubernetes often binds a claim only at its next pass, 15 s later. The pod's back-off adds to that.
BINDING_TIMEOUT = 90


def mounting(**paths):
    return {"volumeMounts": [{"name": name, "mountPath": path} for name, path in paths.items()]}


def marks_in(directory):
    return {path.name for path in directory.rglob("in-*")}


def run_marking(remote):
    """Runs a pod that writes to its root, its /tmp and an emptyDir. Returns its compute node."""
    remote.run(remote.idler(MARK, **mounting(v="/v")), volumes=[{"name": "v"}], **NEVER)
    remote.space.wait_ready()
    assert until(remote.logs, "its first line") == "marked\n"
    (job_directory,) = remote.job_files()
    assert marks_in(job_directory) == set()
    return remote.compute_node()


@pytest.fixture
def claim(api, space):
    """Call it with a name and a volume's source. It returns a pod's volume for a claim to that."""
    made = []

    def create(name, **source):
        made.append(f"{space.name}-{name}")
        term = {"key": "kubernetes.io/hostname", "operator": "In", "values": [space.name]}
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = {
            "capacity": {"storage": "1Mi"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [term]}]}},
        }
        body = {"metadata": {"name": made[-1]}, "spec": common | volume | source}
        api.create("/api/v1/persistentvolumes", body)
        request = {"volumeName": made[-1], "resources": {"requests": {"storage": "1Mi"}}}
        space.create("persistentvolumeclaims", name, spec=common | request)
        return {"name": name, "persistentVolumeClaim": {"claimName": name}}

    yield create
    for name in made:
        api.delete(f"/api/v1/persistentvolumes/{name}")


def test_a_container_has_room_memory_volumes_and_devices_as_on_a_kubelet(remote):
    script = """
        dd if=/dev/zero of=/big bs=1M count=100 conv=fsync 2> /dev/null
        echo "root=$?"
        echo "volume=$(stat -f -c %T /fast)"
        echo "shared=$(cat /dev/shm/note)"
        echo "infiniband=$(ls /dev/infiniband)"
    """
    writer = remote.sh("echo hello > /dev/shm/note", "writer")
    remote.start(options={"nodelist": "c1"})
    output = remote.output(
        remote.sh(script, **mounting(fast="/fast")),
        initContainers=[writer],
        volumes=[{"name": "fast", **IN_MEMORY}],
        timeout=60,
    )
    expected = ["root=0", "volume=tmpfs", "shared=hello", "infiniband=uverbs0"]
    assert output.splitlines() == expected


def test_a_memory_volume_can_be_dev_shm_on_a_node_with_no_infiniband(remote):
    remote.start(options={"nodelist": "c2"})
    mounts = mounting(shm="/dev/shm")
    script = "stat -f -c %T /dev/shm; cat /dev/shm/note; test ! -e /dev/infiniband"
    output = remote.output(
        remote.sh(script, **mounts),
        initContainers=[remote.sh("echo hello > /dev/shm/note", "writer", **mounts)],
        volumes=[{"name": "shm", **IN_MEMORY}],
    )
    assert output == "tmpfs\nhello\n"
    shared_memory = remote.compute_node().path("/dev/shm")
    until(lambda: not list(shared_memory.rglob("note")), "the memory to be freed")


def test_a_container_knows_its_job_but_mpirun_would_not_look_for_slurm(remote):
    variables = dict(line.split("=", 1) for line in remote.output(remote.sh("env")).splitlines())
    assert variables["SLURM_JOB_ID"] == remote.job()
    # Open MPI looks for the first three, and MPICH and Intel MPI for the list of nodes.
    telling = {"SLURM_JOBID", "SLURM_NODELIST", "SLURM_TASKS_PER_NODE", "SLURM_JOB_NODELIST"}
    assert telling & variables.keys() == set()


def test_scratch_is_in_the_compute_nodes_tmp_and_goes_with_a_cancelled_job(remote):
    node = run_marking(remote)
    assert marks_in(node.tmp) == MARKS
    remote.slurm("scancel", remote.job())
    remote.space.wait_phase("Failed")
    until(lambda: not list(node.tmp.iterdir()), "the node's /tmp to be empty")


@pytest.mark.parametrize(
    "config",
    [{"setup": ["export TMPDIR=/local"]}, {"scratchDir": "/local"}],
    ids=["TMPDIR", "scratchDir"],
)
def test_scratch_is_where_the_site_says_and_goes_with_a_deleted_pod(remote, config):
    remote.start(**config)
    node = run_marking(remote)
    assert marks_in(node.local) == MARKS
    remote.space.delete()
    remote.space.wait_gone()
    until(lambda: not list(node.local.iterdir()), "the scratch directory to be empty")


def test_claims_reach_only_the_allowed_directories(remote, claim):
    projects = remote.slurm.user_directory()
    private = remote.slurm.user_directory()
    (private / "secret").write_text("hunter2")
    remote.slurm.as_user("mkdir", projects / "in", projects / "out")
    (projects / "in/data").write_text("input\n")
    (projects / "link").symlink_to(private)
    good = [
        claim("source", hostPath={"path": str(projects / "in")}),
        claim("target", local={"path": str(projects / "out")}),
    ]
    outside = claim("outside", hostPath={"path": str(private)})
    linked = claim("linked", hostPath={"path": str(projects / "link")})

    remote.start(allowedHostPaths=[str(projects)])
    copy = remote.sh("cp /in/data /out/copy", **mounting(source="/in", target="/out"))
    remote.run(copy, volumes=good, **NEVER)
    for volume in (outside, linked):
        name = volume["name"]
        reader = remote.sh("cat /v/secret", **mounting(**{name: "/v"}))
        remote.run(reader, name=name, volumes=[volume], **NEVER)

    end = terminated(remote.space.wait(terminated, "its end", timeout=BINDING_TIMEOUT))
    assert end["exitCode"] == 0, end
    result = projects / "out/copy"
    assert (result.read_text(), result.stat().st_uid) == ("input\n", UID)

    def names_the_guard(pod):
        return "`allowedHostPaths`" in waiting(pod).get("message", "")

    remote.space.wait(names_the_guard, "a refusal", "outside", BINDING_TIMEOUT)

    def is_explained(pod):
        said = [event["message"] for event in remote.space.events("FailedMount")]
        return str(projects / "link") in str([pod["status"], said])

    pod = remote.space.wait(is_explained, "a word about the link", "linked", BINDING_TIMEOUT)
    assert pod["status"]["phase"] != "Succeeded"
    assert b"hunter2" not in remote.kubectl("logs", "linked").stdout
