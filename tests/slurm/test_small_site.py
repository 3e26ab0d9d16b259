"""Slurm 22.05 on one host, with no accounting. It soon forgets a job."""

from contextlib import contextmanager

import pytest

from tests.support.site.node import SlurmNode, checked
from tests.support.slurm import Slurm
from tests.support.space import terminated
from tests.support.waiting import until
from vknode.providers.slurm import SlurmProvider
from vknode.testing import Conformance

pytestmark = pytest.mark.xdist_group("small site")


@pytest.fixture(scope="module")
def slurm():
    with Slurm(min_job_age=2, confined=True) as slurm:
        yield slurm


@pytest.fixture
def remote(request, slurm, registries, tmp_path):
    config = slurm.config(tmp_path / "work dir", ssh=True)
    yield from checked(SlurmNode(request, slurm, config, registries, tmp_path))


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


class TestSlurm(Conformance):
    provider = SlurmProvider

    @pytest.fixture(autouse=True)
    def _site(self, slurm, registries):
        self.slurm = slurm
        self.config = slurm.config(slurm.directory / "work", ssh=True)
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
