"""No job is lost, leaked or run twice. OUTAGE=600 makes the outages last ten minutes."""

import os
import random
import time

import psutil
import pytest

from tests.support.api import condition
from tests.support.space import status_of, terminated, waiting
from tests.support.waiting import until

OUTAGE = float(os.environ.get("OUTAGE", "8"))
TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"


def once(remote, script):
    """For `wrap`: the script the first time, and the real command after that."""
    return f'mkdir {remote.directory}/once 2>&- || exec "$REAL" "$@"\n{script}'


@pytest.mark.parametrize(
    "script",
    [
        "{pause}; exit 1",
        '{pause}; "$REAL" "$@"',
        '"$REAL" "$@" > /dev/null; {pause}; exit 1',
    ],
    ids=["no job", "a late job", "a job"],
)
def test_the_agent_is_killed_during_sbatch(remote, script):
    reached, go = remote.directory / "reached", remote.directory / "go"
    pause = f"touch {reached}; timeout 60 sh -c 'until [ -e {go} ]; do sleep 0.1; done'"
    config = {"setup": remote.wrap("sbatch", once(remote, script.format(pause=pause)))}
    remote.start(runtime="none", **config)
    remote.run_counted(then="sleep 2")
    until(reached.exists, "sbatch")
    remote.agent.kill()
    remote.start(runtime="none", **config)
    remote.job()
    go.touch()
    remote.check_each_ran_once("p")


def test_the_agent_is_killed_at_random_while_pods_come_and_go(remote):
    chance, kept = random.Random(1), []
    for number in range(6):
        remote.start(runtime="none")
        kept.append(f"kept-{number}")
        remote.run_counted(kept[-1], "sleep 1")
        remote.run(remote.idler(), name=f"deleted-{number}")
        if number:
            remote.space.delete(f"deleted-{number - 1}", grace=chance.choice([0, 30]))
        time.sleep(chance.uniform(0, 1.5))
        remote.agent.kill()
    remote.space.delete("deleted-5")
    remote.start(runtime="none")
    remote.check_each_ran_once(*kept)


def test_sbatch_times_out_after_it_has_submitted(remote):
    script = once(remote, f'"$REAL" "$@" > /dev/null; {TIMED_OUT}')
    remote.start(runtime="none", setup=remote.wrap("sbatch", script))
    remote.run_counted()
    remote.check_each_ran_once("p")


@pytest.mark.parametrize("daemon", ["slurmctld", "sshd"])
def test_an_outage_evicts_nothing_and_loses_nothing(remote, daemon):
    def node():
        return remote.space.api.node(remote.space.name)

    remote.start(runtime="none")
    remote.run_counted(then=f"until [ -e {remote.directory}/go ]; do sleep 0.1; done")
    for name in ("stays", "goes"):
        remote.run(remote.idler(f"sleep {OUTAGE + 600} & wait"), name=name)
    for name in ("p", "stays", "goes"):
        remote.space.wait_ready(name)
    with remote.slurm.without(daemon):
        until(lambda: len(node()["spec"]["taints"]) > 1, "the node to keep new pods away", 90)
        (remote.directory / "go").touch()
        remote.space.delete("goes")
        remote.run_counted("late")
        time.sleep(OUTAGE)
        assert condition(node())["status"] == "True"
        assert {taint["effect"] for taint in node()["spec"]["taints"]} == {"NoSchedule"}
    remote.space.wait_gone("goes", timeout=90)
    assert status_of(remote.space.wait_ready("stays"))["restartCount"] == 0
    remote.space.delete("stays")
    remote.space.wait_phase("Succeeded", "late", timeout=330)  # its back-off has grown
    remote.check_each_ran_once("p", "late")


def test_a_pod_goes_on_without_the_agent_and_then_gets_a_new_token(remote):
    script = "cat /var/run/secrets/*/*/token; [ -e /v/again ] || { touch /v/again; exit 3; }"
    gate = f"until [ -e {remote.directory}/go ]; do sleep 0.1; done; {script}"
    remote.start(runtime="none")
    mounts = [{"name": "v", "mountPath": "/v"}]
    remote.run(remote.idler(gate, volumeMounts=mounts), volumes=[{"name": "v"}])
    remote.space.wait_ready()
    remote.agent.kill()
    (remote.directory / "go").touch()
    until(lambda: len(remote.job_files("*/processes/*")) == 2, "the restart")
    time.sleep(1)  # tokens that are issued within one second can be equal
    remote.start(runtime="none")
    remote.space.wait(lambda pod: status_of(pod)["restartCount"] == 1, "the count")
    first = remote.logs("--previous").encode()

    def token():
        return remote.kubectl("exec", "p", "--", "sh", "-c", script).stdout

    until(lambda: token() not in (b"", first), "the new token")


def sleepers(seconds):
    everyone = psutil.process_iter(["cmdline"])
    return [process for process in everyone if process.info["cmdline"] == ["sleep", seconds]]


def runner_of(process):
    return next(parent for parent in process.parents() if parent.cmdline()[-1] == "job")


def test_a_killed_runner_fails_its_pod_and_leaves_no_process(remote):
    remote.start(runtime="none")
    remote.run_counted(then="exec sleep 612")
    remote.space.wait_ready()
    (sleeper,) = until(lambda: sleepers("612"), "the command")
    runner_of(sleeper).kill()
    pod = remote.space.wait_phase("Failed")
    assert (pod["status"]["reason"], terminated(pod)["exitCode"]) == ("RunnerFailed", 137)
    until(lambda: not sleepers("612"), "the command to end")


def test_a_deleted_pod_goes_even_if_its_runner_hangs(remote):
    remote.start(runtime="none")
    remote.run(remote.sh("exec sleep 613"), terminationGracePeriodSeconds=1)
    remote.space.wait_ready()
    (sleeper,) = until(lambda: sleepers("613"), "the command")
    runner_of(sleeper).suspend()
    remote.space.delete()
    remote.space.wait_gone(timeout=60)
    until(lambda: not sleepers("613"), "the command to end")


def test_slurm_is_asked_at_most_twice_per_interval(remote):
    calls = remote.directory / "calls"
    for command in ("squeue", "sinfo", "sacct", "scontrol"):
        setup = remote.wrap(command, f'echo {command} >> {calls}; exec "$REAL" "$@"')
    began = time.monotonic()
    remote.start(runtime="none", setup=setup, options={"hold": None}, pollInterval="1s")
    for number in range(60):
        remote.run(remote.sh("true"), name=f"p{number}")
    until(lambda: len(remote.slurm.jobs()) == 60, "the jobs", 60)
    remote.space.wait(
        lambda pod: "Held" in waiting(pod).get("message", ""), "Slurm's reason", "p59"
    )
    # The first poll comes with a survey of the site, which is shared among six polls.
    until(lambda: calls.read_text().split().count("squeue") >= 6, "six polls")
    assert 0 < len(calls.read_text().split()) <= 2 * (time.monotonic() - began)
