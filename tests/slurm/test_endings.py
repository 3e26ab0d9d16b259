"""Each way in which Slurm ends a job fails its pod, even if the container then exits 0.

Time limits, pre-emption and `scancel` are in `test_checkpoints.py`.
"""

from contextlib import suppress

from tests.support.waiting import until

OBLIGING = "trap 'exit 0' TERM; echo begun; sleep 600 & wait"


def begin(remote, restart_policy="Never", **fields):
    remote.run(remote.sh(OBLIGING, **fields), restartPolicy=restart_policy)
    remote.space.wait_ready()
    until(remote.logs, "its first line")
    return remote.job()


def check_failure(remote, reason, timeout=30):
    pod = remote.space.wait_phase("Failed", timeout=timeout)
    assert pod["status"]["reason"] == reason
    assert remote.logs().startswith("begun\n")
    until(lambda: not remote.job_files("*/pod.json"), "its Secrets to go")
    return pod


def test_running_out_of_memory(remote):
    grow = f"echo begun; x=$(head -c 200000000 /dev/zero | tr '\\0' x); {OBLIGING}"
    remote.run(remote.sh(grow, resources={"limits": {"memory": "50Mi"}}), restartPolicy="Never")
    check_failure(remote, "OutOfMemory", timeout=90)


def test_a_node_failure(remote):
    begin(remote)
    node = f"NodeName={remote.shown()['BatchHost']}"
    remote.slurm("scontrol", "update", node, "State=DOWN", "Reason=test")
    try:
        check_failure(remote, "NodeFailure")
    finally:
        with suppress(AssertionError):  # it may have come back by itself
            remote.slurm("scontrol", "update", node, "State=RESUME")


def test_a_setup_that_fails_on_the_compute_node(remote):
    remote.start(setup=['[ -z "$SLURM_JOB_ID" ] || { echo no such module; exit 1; }'])
    remote.run(remote.sh("true"), restartPolicy="Never")
    status = remote.space.wait_phase("Failed")["status"]
    assert status["reason"] == "RunnerFailed"
    assert "no such module" in status["message"]


def test_the_restart_policy_does_not_bring_a_cancelled_job_back(remote):
    remote.slurm("scancel", job := begin(remote, restart_policy="Always"))
    check_failure(remote, "Cancelled")
    assert remote.job() == job
