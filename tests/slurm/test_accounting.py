"""Slurm 22.05 with accounting, on one host. The agent is on the login node, and needs no SSH."""

import re

import pytest

from tests.support.site.node import SlurmNode, checked
from tests.support.slurm import Slurm
from tests.support.space import waiting
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port

pytestmark = pytest.mark.xdist_group("accounting")


@pytest.fixture(scope="module")
def slurm():
    with Slurm(accounting=True, confined=True) as slurm:
        yield slurm


@pytest.fixture
def local(request, slurm, registries, tmp_path):
    config = slurm.config(slurm.directory / "work dir")
    yield from checked(SlurmNode(request, slurm, config, registries, tmp_path))


def test_a_pod_gets_its_resources_and_none_of_the_agents_variables(local):
    script = 'echo "$CUDA_VISIBLE_DEVICES|$AGENTS_OWN"'
    local.run(local.idler(script, resources={"limits": {"nvidia.com/gpu": "1"}}))
    local.space.wait_ready()
    assert until(local.logs, "its first line") == "0|\n"
    assert local.kubectl("exec", "p", "--", "echo", "inside").stdout == b"inside\n"
    local.slurm("scancel", local.job())
    assert local.space.wait_phase("Failed")["status"]["reason"] == "Cancelled"


def test_the_agents_variables_stay_out_of_a_job_with_no_container(local):
    local.start(runtime="none")
    assert local.output(local.sh('echo "[$AGENTS_OWN]"')) == "[]\n"


def test_a_cluster_can_be_reached_only_by_its_name(local):
    """The login node's own configuration names a controller that is not there."""
    own = (local.slurm.directory / "slurm.conf").read_text()
    other = own.replace("ClusterName=test", "ClusterName=other")
    other = re.sub(r"SlurmctldPort=\d+", f"SlurmctldPort={reserve_port()}", other)
    file = local.directory / "other.conf"
    file.write_text(other)
    on_the_login_node = f'[ "$SLURMD_NODENAME" ] || export SLURM_CONF={file}'
    local.start(runtime="none", options={"clusters": "test"}, setup=[on_the_login_node])
    local.run(local.idler("echo begun"))
    local.space.wait_ready()
    assert local.capacity()["cpu"] == "8"
    done = local.kubectl("exec", "p", "--", "echo", "inside")
    assert done.stdout == b"inside\n", done.stderr
    assert local.logs() == "begun\n"


def test_pods_wait_for_a_submission_limit(local):
    local.slurm.limit(MaxSubmitJobsPU=2)
    try:
        local.start(runtime="none")
        for name in (names := [f"p{number}" for number in range(5)]):
            local.run_counted(name, f"until [ -e {local.directory}/go ]; do sleep 0.1; done")

        def held():
            return [pod for pod in local.space.pods() if "SubmissionLimit" in waiting(pod).values()]

        until(lambda: len(held()) == 3, "three pods to wait")
        (local.directory / "go").touch()
        local.check_each_ran_once(*names)
    finally:
        local.slurm.limit(MaxSubmitJobsPU=9999)


def test_a_job_that_slurm_will_never_take_fails_its_pod(local):
    local.start(runtime="none", account="absent")
    local.run_counted()
    assert "Invalid account" in str(local.space.wait_phase("Failed")["status"])
