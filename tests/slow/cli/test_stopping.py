"""What signals do to a command that is in the middle of something."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress

import anyio
import psutil
import pytest

from tests.support.agents import ROOT, VKNODE
from tests.support.api import condition, seconds
from tests.support.batch import Batch, Scheduler
from tests.support.waiting import until


class Gated(Batch):
    """Its `start` waits for a file."""

    call_timeout = 120

    async def start(self, run, pod):
        self.context.log.info("start.entered")
        while not (self.context.config.directory / "open").exists():  # noqa: ASYNC110
            await anyio.sleep(0.02)
        return await super().start(run, pod)


@pytest.fixture
def mid_start(space, spawn_agent, tmp_path):
    """Starts an agent, and returns once it is inside the `start` of the pod `p`."""
    (tmp_path / "batch.json").write_text(json.dumps({"directory": str(tmp_path / "jobs")}))
    ours = {
        "provider": "tests.slow.cli.test_stopping:Gated",
        "provider_config": tmp_path / "batch.json",
    }

    def mid_start(**settings):
        agent = spawn_agent(**ours, **settings)
        space.run(restartPolicy="Never")
        agent.wait_logged("start.entered")
        return agent

    return mid_start


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["TERM", "HUP"])
def test_a_start_is_finished_while_the_lease_is_renewed(api, space, mid_start, tmp_path, number):
    agent = mid_start(lease_renew_interval="500ms")
    agent.send_signal(number)
    signalled = time.time()
    space.run("late")

    def renewed_late():
        assert agent.poll() is None, "the agent did not wait for the start"
        return seconds(api.lease(space.name)["spec"]["renewTime"]) > signalled + 2.5

    until(renewed_late, "a renewal during the drain")
    (tmp_path / "jobs/open").touch()
    assert agent.wait(10) == 0
    assert condition(space.pod(), "vknode/Run")["reason"] == "Started"
    assert len(Scheduler(tmp_path / "jobs").history()) == 1


def test_a_second_signal_cuts_the_drain_short(mid_start):
    agent = mid_start(drain_timeout="10m")
    agent.terminate()
    agent.wait_logged("agent.draining")
    agent.terminate()
    assert agent.wait(20) == 0
    assert agent.logged("agent.drain_cut_short")


def test_the_drain_is_bounded(mid_start):
    agent = mid_start(drain_timeout="500ms")
    agent.terminate()
    assert agent.wait(20) == 0
    assert agent.logged("agent.drain_cut_short")


def test_a_leader_keeps_its_lease_until_it_has_drained(
    api, control_plane, space, mid_start, tmp_path
):
    election = {"leader_elect_namespace": space.name, "leader_elect_retry_period": "300ms"}
    agent = mid_start(kubeconfig=control_plane.kubeconfig, leader_elect=True, **election)
    path = f"/apis/coordination.k8s.io/v1/namespaces/{space.name}/leases/vknode-{space.name}"
    agent.terminate()
    signalled = time.time()
    until(lambda: seconds(api.get(path)["spec"]["renewTime"]) > signalled + 1, "a renewal", 10)
    (tmp_path / "jobs/open").touch()
    assert agent.wait(10) == 0
    assert not api.get(path)["spec"].get("holderIdentity")
    assert space.pod()["status"]["phase"] == "Running"


def test_a_deposed_leader_lets_the_start_under_way_finish(
    api, control_plane, space, mid_start, tmp_path
):
    election = {"leader_elect_namespace": space.name, "leader_elect_retry_period": "300ms"}
    agent = mid_start(kubeconfig=control_plane.kubeconfig, leader_elect=True, **election)
    path = f"/apis/coordination.k8s.io/v1/namespaces/{space.name}/leases/vknode-{space.name}"
    api.patch(path, {"spec": {"holderIdentity": "another"}})
    agent.wait_logged("agent.draining", timeout=10)
    (tmp_path / "jobs/open").touch()
    agent.wait_logged("election.lost")
    assert len(Scheduler(tmp_path / "jobs").history()) == 1
    assert condition(space.pod(), "vknode/Run")["reason"] == "Starting"  # it wrote nothing more


def test_closing_the_terminal_of_dev_stops_its_workloads(tmp_path):
    marker = tmp_path / "pid"
    # The state directory is the user's own, so no removal of the cluster's directory helps.
    flags = ["--provider=process", f"--state-dir={tmp_path / 'state'}", "--log-level=debug"]
    pod = f"kubectl run p --image=none --command -- sh -c 'echo $$$$ > {marker}; exec sleep 600'"
    terminal, its_end = pty.openpty()
    dev = subprocess.Popen(
        ["setsid", "--ctty", VKNODE, "dev", *flags, "--", "sh", "-c", f"{pod}; exec sleep 600"],
        cwd=ROOT,
        **dict.fromkeys(("stdin", "stdout", "stderr"), its_end),
    )
    os.close(its_end)
    os.set_blocking(terminal, False)

    def workload():
        with suppress(BlockingIOError):  # read all that there is, so that it never blocks
            while os.read(terminal, 65536):
                pass
        pid = marker.exists() and marker.read_text().strip()
        return pid and psutil.Process(int(pid))

    process = None
    try:
        process = until(workload, "the workload", timeout=120)
        os.close(terminal)
        assert dev.wait(30) == 130
        until(lambda: not process.is_running(), "the workload to end", timeout=5)
    finally:
        dev.kill()
        if process and process.is_running():
            process.kill()
