"""Each way in which Slurm ends a job fails its pod, even if the container then exits 0."""

from contextlib import suppress

import pytest

from tests.support.api import condition
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

OBLIGING = "trap 'exit 0' TERM; echo begun; sleep 600 & wait"


def begin(site, restart_policy="Never", **fields):
    site.run(site.sh(OBLIGING, **fields), restartPolicy=restart_policy)
    site.space.wait_ready()
    until(site.logs, "its first line")
    return site.job()


def check_failure(site, reason, timeout=30):
    pod = site.space.wait_phase("Failed", timeout=timeout)
    assert pod["status"]["reason"] == reason
    assert site.logs().startswith("begun\n")
    until(lambda: not list(site.work.glob("nodes/*/*/pod.json")), "its Secrets to go")
    return pod


def test_an_outside_scancel(site):
    site.slurm("scancel", job := begin(site))
    assert job in check_failure(site, "Cancelled")["status"]["message"]


def test_the_time_limit(remote):
    remote.slurm("scontrol", "update", f"JobId={begin(remote)}", "EndTime=now+1")
    check_failure(remote, "TimeLimit", timeout=90)  # Slurm looks every 30 seconds


def test_running_out_of_memory(remote):
    grow = f"echo begun; x=$(head -c 200000000 /dev/zero | tr '\\0' x); {OBLIGING}"
    remote.run(remote.sh(grow, resources={"limits": {"memory": "50Mi"}}), restartPolicy="Never")
    check_failure(remote, "OutOfMemory", timeout=90)


def test_preemption(remote):
    begin(remote, resources={"requests": {"cpu": "8"}})
    remote.slurm("sbatch", "--partition=urgent", "--wrap=true")
    assert condition(check_failure(remote, "Preempted"), "DisruptionTarget")["status"] == "True"


def test_a_node_failure(remote):
    begin(remote)
    remote.slurm("scontrol", "update", "NodeName=c1", "State=DOWN", "Reason=test")
    try:
        check_failure(remote, "NodeFailure")
    finally:
        with suppress(AssertionError):  # it may have come back by itself
            remote.slurm("scontrol", "update", "NodeName=c1", "State=RESUME")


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
