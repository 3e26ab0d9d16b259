"""A site with no accounting, whose Slurm soon forgets a job."""

import shutil
from contextlib import contextmanager

import pytest

from tests.support.slurm import SYSTEM_PYTHON, Slurm
from tests.support.space import terminated
from tests.support.waiting import until
from vknode.providers.slurm import SlurmProvider
from vknode.testing import Conformance

pytestmark = pytest.mark.slurm

NOBODY = 65534


@pytest.fixture(scope="module")
def slurm():
    with Slurm(min_job_age=2) as slurm:
        yield slurm


def test_jobs_end_and_are_forgotten_while_the_agent_is_away(remote):
    remote.start(runtime="none")
    wait = f"trap 'exit 0' TERM; until [ -e {remote.directory}/go ]; do sleep 0.1; done"
    scripts = {"good": wait, "bad": f"{wait}; exit 3", "cancelled": wait}
    for name, script in scripts.items():
        remote.run(remote.sh(f"echo begun; {script}"), name=name, restartPolicy="Never")
    for name in scripts:
        remote.space.wait_ready(name)
    remote.agent.kill()
    remote.slurm("scancel", remote.job("cancelled"))
    until(lambda: len(remote.slurm.jobs()) == 2, "the cancellation")
    (remote.directory / "go").touch()
    until(lambda: not remote.slurm.jobs(states="all"), "Slurm to forget them", 90)
    remote.start(runtime="none")
    remote.space.wait_phase("Succeeded", "good")
    assert terminated(remote.space.wait_phase("Failed", "bad"))["exitCode"] == 3
    assert remote.space.wait_phase("Failed", "cancelled")["status"]["reason"] == "Interrupted"
    assert (remote.logs(pod="good"), remote.slurm.jobs(states="all")) == ("begun\n", [])


def test_the_user_needs_no_privileges(remote):
    (home := remote.slurm.directory / "home").mkdir()
    shutil.chown(home, NOBODY)
    become = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"
    python = home / "python"
    python.write_text(
        f'#!/bin/sh\n[ $(id -u) = 0 ] && set -- {become} {SYSTEM_PYTHON} "$@" ||'
        f' set -- {SYSTEM_PYTHON} "$@"\nexec "$@"\n'
    )
    python.chmod(0o755)
    remote.work = home / "work"
    remote.configure(
        runtime="none", workDir=str(remote.work), python=str(python), setup=["PATH=/usr/bin:/bin"]
    )
    remote.run(remote.idler("id -u"))
    remote.space.wait_ready()
    assert remote.kubectl("exec", "p", "--", "id", "-u").stdout == b"%d\n" % NOBODY
    assert remote.logs() == f"{NOBODY}\n"


class TestSlurm(Conformance):
    provider = SlurmProvider

    @pytest.fixture(autouse=True)
    def _site(self, slurm, registries, tmp_path):
        self.slurm, self.config = slurm, slurm.config(tmp_path / "work", ssh=True)
        self.image = f"{registries[0]}/busybox:1"
        self.server_command = "httpd -f -p 127.0.0.1:{port}"

    @contextmanager
    def hold_queue(self):
        self.slurm("scontrol", "update", "PartitionName=main", "State=DOWN")
        try:
            yield
        finally:
            self.slurm("scontrol", "update", "PartitionName=main", "State=UP")

    def cut_off(self):
        return self.slurm.without("sshd")

    def forget(self, run):
        until(lambda: run.key not in self.slurm.jobs("%j", "all"), "Slurm to forget the job", 90)
