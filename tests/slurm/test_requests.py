"""What a pod asks of Slurm, and what it does when Slurm says no."""

from tests.support.space import waiting
from tests.support.waiting import until

NEVER = {"restartPolicy": "Never"}
DEFAULT_MEBIBYTES = 500
# Slurm measures a job's memory every two seconds.
OUTLAST_A_MEASUREMENT = "sleep 5"


def annotated(annotations):
    return {"metadata": {"annotations": annotations}, **NEVER}


def mebibytes(job):
    """Returns the memory of a job that has one CPU."""
    amount = job.get("MinMemoryNode") or job["MinMemoryCPU"]
    return float(amount[:-1]) * {"M": 1, "G": 1024}[amount[-1]]


def test_a_sidecars_small_request_is_not_the_whole_pods_limit(remote):
    small = {"requests": {"memory": "10Mi"}}
    sidecar = remote.idler(name="side", restartPolicy="Always", resources=small)
    hold_150_mb = f"dd if=/dev/zero bs=150M count=1 | {OUTLAST_A_MEASUREMENT}"
    remote.run(remote.sh(hold_150_mb), initContainers=[sidecar], **NEVER)
    assert mebibytes(remote.shown()) >= DEFAULT_MEBIBYTES
    remote.space.wait_phase("Succeeded", timeout=60)


def test_vknodes_own_processes_do_not_use_up_small_limits(remote):
    small = {"limits": {"memory": "10Mi"}}
    containers = [remote.sh(OUTLAST_A_MEASUREMENT, name, resources=small) for name in "abc"]
    remote.run(*containers, **NEVER)
    pod = remote.space.wait(
        lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"), "its end", timeout=60
    )
    assert (pod["status"]["phase"], pod["status"].get("reason")) == ("Succeeded", None)


def test_a_pod_waits_while_its_partition_is_drained(remote):
    remote.start(runtime="none")
    until(lambda: remote.capacity().get("cpu") == "8", "the node's CPUs")
    with remote.slurm.partition("main", State=("DRAIN", "UP")):
        remote.run_counted()
        pod = remote.space.wait(lambda pod: "drain" in str(pod["status"]), "sbatch's words")
        assert pod["status"]["phase"] == "Pending"
        until(lambda: remote.capacity()["cpu"] == "0", "the node to offer no CPU")
    remote.check_each_ran_once("p")
    until(lambda: remote.capacity()["cpu"] == "8", "the CPUs to return")


def test_a_mistyped_reservation_fails_the_pod_with_sbatchs_words(remote):
    remote.start(runtime="none", options={"reservation": "mistyped"})
    remote.run_counted()
    assert "reservation is invalid" in str(remote.space.wait_phase("Failed")["status"])


def test_a_deadline_beyond_the_partitions_limit_gets_that_limit(remote):
    remote.start(runtime="none")
    remote.run(remote.sh("true"), activeDeadlineSeconds=7 * 24 * 3600, **NEVER)
    assert remote.shown()["TimeLimit"] == "10:00:00"
    remote.space.wait_phase("Succeeded")


def test_an_option_that_takes_no_value_is_sent_bare(remote):
    remote.start(runtime="none", options={"use-min-nodes": None})
    assert remote.output(remote.sh("echo ran")) == "ran\n"


def test_interlinks_job_name_is_accepted_and_its_flavor_chooses_a_preset(remote):
    remote.start(runtime="none", presets={"big": {"partition": "gpu"}})
    annotations = {
        "slurm-job.vk.io/flags": "--job-name=training -t 30",
        "slurm-job.vk.io/flavor": "big",
    }
    remote.run(remote.sh("true"), **annotated(annotations))
    remote.space.wait_phase("Succeeded")
    job = remote.shown()
    assert (job["Partition"], job["TimeLimit"]) == ("gpu", "00:30:00")


def test_interlinks_other_annotations_are_refused_with_the_way_to_do_it_here(remote):
    cases = {
        "pre-exec": ("module load cuda", "`setup`"),
        "mpi-flags": ("-np 2", "mpirun"),
        "singularity-mounts": ("--bind /projects", "hostPath"),
        "singularity-options": ("--nv", "GPU"),
    }
    remote.start(runtime="none")
    for name, (value, _) in cases.items():
        remote.run(remote.sh("true"), name=name, **annotated({f"slurm-job.vk.io/{name}": value}))
    for name, (_, way) in cases.items():
        message = waiting(remote.space.wait_reason("Refused", name))["message"]
        assert f"slurm-job.vk.io/{name}" in message
        assert way in message
    assert remote.job_files() == []
