"""However Slurm ends a job, its container gets one SIGTERM and keeps its root while it saves."""

from datetime import UTC, datetime

import pytest

from tests.support.api import condition
from tests.support.waiting import until

GRACE = 25
# It pauses before it saves, so that any further signal, or the loss of its root, comes first.
TRAINING = """
trap 'echo TERM >> /out/signals; stopping=1' TERM
echo weights > /weights
echo begun
until [ "$stopping" ]; do sleep 0.2 & wait; done
date +%s > /out/stopped
for pause in 1 2 3 4 5 6; do sleep 0.5 & wait; done
cat /weights /etc/group > /out/checkpoint
"""


def train(remote, container=None, **config):
    remote.start(allowHostPath=True, **config)
    mounts = [{"name": "out", "mountPath": "/out"}]
    remote.run(
        remote.sh(TRAINING, volumeMounts=mounts, **(container or {})),
        volumes=[{"name": "out", "hostPath": {"path": str(remote.directory)}}],
        restartPolicy="Never",
        terminationGracePeriodSeconds=GRACE,
    )
    remote.space.wait_ready()
    until(remote.logs, "its first line")
    remote.wait_shielded()


def check_it_has_saved(remote, reason):
    """Returns the pod, which has failed although its container exited 0."""
    pod = remote.space.wait_phase("Failed", timeout=120)  # Slurm checks limits every 30 seconds
    checkpoint = remote.directory / "checkpoint"
    assert checkpoint.exists(), remote.logs()
    assert checkpoint.read_text().startswith("weights\nroot:"), remote.logs()
    assert (remote.directory / "signals").read_text() == "TERM\n"
    assert pod["status"]["reason"] == reason
    assert remote.logs().startswith("begun\n")
    until(lambda: not remote.job_files("*/pod.json"), "its Secrets to go")
    return pod


def test_a_pod_is_stopped_with_its_hook_and_its_grace_period_before_the_time_limit(remote):
    hook = {"exec": {"command": ["sh", "-c", "test ! -e /out/signals && touch /out/hooked"]}}
    train(remote, {"lifecycle": {"preStop": hook}}, timeLimit="1")
    limit = datetime.fromisoformat(remote.shown()["EndTime"]).replace(tzinfo=UTC)
    check_it_has_saved(remote, "TimeLimit")
    assert (remote.directory / "hooked").exists()
    notice = limit.timestamp() - int((remote.directory / "stopped").read_text())
    assert GRACE - 8 <= notice <= 30  # the hook takes some of the grace period


def test_a_pod_saves_when_its_time_limit_is_cut_short(remote):
    train(remote)
    remote.slurm("scontrol", "update", f"JobId={remote.job()}", "EndTime=now+1")
    check_it_has_saved(remote, "TimeLimit")


@pytest.mark.parametrize("grace_time", [0, 10])
def test_a_pod_saves_when_it_is_preempted(remote, grace_time):
    with remote.slurm.partition("main", GraceTime=(grace_time, 0)):
        train(remote, {"resources": {"requests": {"cpu": "4"}}})
        urgent = ["--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true"]
        remote.slurm("sbatch", *urgent)
        pod = check_it_has_saved(remote, "Preempted")
    assert condition(pod, "DisruptionTarget")["status"] == "True"


def test_a_pod_saves_when_its_job_is_cancelled(remote):
    train(remote)
    job = remote.job()
    remote.slurm("scancel", job)
    assert job in check_it_has_saved(remote, "Cancelled")["status"]["message"]
