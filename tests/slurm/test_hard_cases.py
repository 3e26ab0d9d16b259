"""Pods that ignore Slurm, runners that are killed, and paths that change during a start."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.space import terminated
from tests.support.waiting import until
from vknode.providers.slurm.job.shield import withhold_sigterm

NEVER = {"restartPolicy": "Never"}


def left_on(node):
    return [*node.tmp.iterdir(), *node.path("/dev/shm").iterdir()]


# With pgid, Slurm signals only the runner, as it does where it tracks processes with cgroups.
@pytest.mark.parametrize("tracking", ["linuxproc", "pgid"])
def test_a_container_that_ignores_scancel_leaves_no_secret_on_its_node(remote, tracking):
    with remote.slurm.configured(f"KillWait=8\nProctrackType=proctrack/{tracking}"):
        remote.run(remote.sh("echo begun; exec sleep 600"), terminationGracePeriodSeconds=600)
        remote.space.wait_ready()
        until(remote.logs, "its first line")
        node = remote.compute_node()
        assert list(node.path("/dev/shm").rglob("token"))
        remote.slurm("scancel", remote.job())
        pod = remote.space.wait_phase("Failed", timeout=60)
    assert (pod["status"]["reason"], terminated(pod)["exitCode"]) == ("Cancelled", 137)
    assert left_on(node) == []


def test_the_next_job_on_a_node_removes_what_a_killed_one_has_left(remote):
    remote.start(options={"nodelist": "c1"})
    node = remote.slurm.hosts["c1"]
    for name in ("killed", "neighbour"):
        remote.run(remote.idler(f"touch /tmp/{name}"), name=name, **NEVER)
        until(lambda name=name: list(node.tmp.rglob(name)), "its file")
    job = remote.job("killed")
    runners = [process for process in node.processes() if process.cmdline()[-1] == "job"]
    (runner,) = [process for process in runners if process.environ()["SLURM_JOB_ID"] == job]
    runner.kill()
    remote.space.wait_phase("Failed", "killed", timeout=60)
    assert list(node.tmp.rglob("killed"))

    remote.output(remote.sh("true"))
    assert not list(node.tmp.rglob("killed"))
    assert list(node.tmp.rglob("neighbour"))
    remote.space.delete("neighbour")
    until(lambda: not left_on(node), "the node to be clean")


def test_a_link_that_is_swapped_in_during_a_start_leads_nowhere(remote):
    projects = remote.slurm.user_directory()
    private = remote.slurm.user_directory()
    remote.slurm.as_user("mkdir", projects / "data")
    (projects / "data/file").write_text("allowed\n")
    (private / "file").write_text("private\n")
    swap = f"mv {projects}/data {projects}/moved; ln -s {private} {projects}/data"
    script = f'case " $* " in *" exec "*) {swap};; esac; exec "$REAL" "$@"'
    remote.start(allowedHostPaths=[str(projects)], setup=remote.wrap("apptainer", script))
    mounts = [{"name": "v", "mountPath": "/v"}]
    volumes = [{"name": "v", "hostPath": {"path": str(projects / "data")}}]
    remote.run(remote.idler("cat /v/file", volumeMounts=mounts), volumes=volumes, **NEVER)
    remote.space.wait_ready()
    assert until(remote.logs, "its first line") == "allowed\n"
    assert remote.kubectl("exec", "p", "--", "cat", "/v/file").stdout == b"allowed\n"
    assert (projects / "data").is_symlink()


def test_a_container_with_a_terminal_gets_sigterm_when_its_pod_is_deleted(remote):
    remote.run(remote.idler("echo begun", tty=True, stdin=True), terminationGracePeriodSeconds=600)
    remote.space.wait_ready()
    until(remote.logs, "its first line")
    remote.space.delete()
    remote.space.wait_gone()


def test_a_pod_that_outgrows_its_size_limit_is_evicted(remote):
    mounts = [{"name": "v", "mountPath": "/v"}]
    writer = remote.idler("head -c 3000000 /dev/zero > /v/big", volumeMounts=mounts)
    remote.run(writer, volumes=[{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}])
    assert remote.space.wait_phase("Failed", timeout=60)["status"]["reason"] == "Evicted"


def test_a_helper_that_has_just_ended_is_no_reason_for_a_warning():
    refusals = []
    with subprocess.Popen(["true"]) as ended:
        until(lambda: psutil.Process(ended.pid).status() == psutil.STATUS_ZOMBIE, "its end")
        with ThreadPoolExecutor(1) as tracer:
            tracer.submit(withhold_sigterm, [Path(f"/proc/{ended.pid}")], refusals.append).result()
    assert refusals == []
