"""The `process` provider on a host where things go wrong."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress

import anyio
import psutil
import pytest

from tests.support.space import NEVER, container, status_of, terminated
from tests.support.waiting import until
from vknode.host.container import HostContainer
from vknode.providers.process import ProcessProvider, descendants


def record_of(process, name="p"):
    key = status_of(process.space.wait_ready(name))["containerID"].split("//")[1]
    return json.loads((process.state / "processes" / key / "status.json").read_text())


def test_no_process_outlives_a_killed_shim(process):
    pid_file = process.directory / "pid"
    escape = f"setsid env -i sh -c 'echo $$$$ > {pid_file}; exec sleep 101'"
    process.run(process.sh(f"{escape} & exec sleep 102"), **NEVER)
    escaped = psutil.Process(int(until(lambda: pid_file.exists() and pid_file.read_text(), "it")))
    os.kill(record_of(process)["shim"], signal.SIGKILL)
    process.space.wait_phase("Failed")
    assert not escaped.is_running() or escaped.status() == psutil.STATUS_ZOMBIE
    assert process.processes() == []


def test_signals_to_a_shim_do_not_damage_its_record_of_the_end(process):
    script = "trap 'trap \"\" TERM; exit 3' TERM; echo ready; sleep 100 & wait"
    process.run(process.sh(script), **NEVER)
    shim, deadline = psutil.Process(record_of(process)["shim"]), time.monotonic() + 30
    until(lambda: b"ready" in process.kubectl("logs", "p").stdout, "the trap")
    with suppress(psutil.NoSuchProcess):
        while shim.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            shim.terminate()
    assert terminated(process.space.wait_phase("Failed"))["exitCode"] == 3


def test_the_sandbox_neither_changes_an_exit_code_nor_hides_a_failed_start(process):
    process.run(container(command=["no-such-program"]), name="typo", **NEVER)
    process.run(container(command=["no-such-program"], tty=True), name="tty", **NEVER)
    process.run(process.sh("echo 'bwrap: a line'; echo another; exit 1"), name="own", **NEVER)
    process.output(process.sh("trap '' TERM; kill 0; sleep 1; exit 0"))
    for name in ("typo", "tty"):
        end = terminated(process.space.wait_phase("Failed", name))
        assert (end["exitCode"], end["reason"]) == (128, "StartError")
        assert "no-such-program" in end["message"]
    assert terminated(process.space.wait_phase("Failed", "own"))["exitCode"] == 1


def test_a_log_that_is_not_followed_ends_however_fast_it_grows(process):
    process.start(logSize="1MiB", logFiles=2)
    process.run(process.sh("exec yes 0123456789"), terminationGracePeriodSeconds=1)
    process.space.wait_ready()
    kubectl, total = process.begin("logs", "p"), 0
    while total < 2**23 and (data := kubectl.stdout.read(2**19)):
        total += len(data)
        time.sleep(0.05)
    assert 0 < total < 2.5 * 2**20


def test_pods_finish_after_the_state_directory_is_removed(process):
    process.run(process.idler())
    process.space.wait_ready()
    subprocess.run(["rm", "-rf", process.state], stderr=subprocess.DEVNULL)
    process.run(process.sh("true"), name="second", **NEVER)
    process.space.delete()
    process.space.wait_phase("Succeeded", "second")
    process.space.wait_gone()
    assert (process.state / "owner.json").exists()
    process.space.api.wait_ready(process.space.name)


def test_usage_takes_one_scan_of_the_host(process, start_agent, api, kubelet, monkeypatch):
    config = {"namespaces": "*", "bubblewrap": "not-installed", "isolation": "none"}
    agent = start_agent(
        ProcessProvider, provider_config=config, state_dir=process.directory / "other"
    )
    for name in "abc":
        process.space.run(name, containers=[process.idler()])
    for name in "abc":
        process.space.wait_ready(name)
    scans, pids = [], psutil.pids
    with monkeypatch.context() as patch:
        patch.setattr(descendants.psutil, "pids", lambda: scans.append(1) or pids())
        patch.setattr(psutil.Process, "children", None)
        port = api.node(process.space.name)["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
        summary = json.loads(kubelet(port).get("/stats/summary")[1])
    assert (len(summary["pods"]), len(scans)) == (3, 1)
    assert all(pod["memory"]["workingSetBytes"] for pod in summary["pods"])
    for name in "abc":
        process.space.delete(name)
    until(lambda: not process.space.pods(), "the pods to go")
    agent.stop()


@pytest.mark.real_time
async def test_a_request_that_is_cancelled_at_any_moment_leaks_no_descriptor(process):
    process.run(process.idler())
    process.space.wait_ready()
    (directory,) = process.state.glob("processes/*")
    before, answered = psutil.Process().num_fds(), False

    async def cancel_after(turns):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
            time.sleep(0.02)  # noqa: ASYNC251 (a stalled loop, so that the answer is there)
        tasks.cancel_scope.cancel()

    for turns in range(40):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_after, turns)
            async with HostContainer(directory).request(exec=["true"], tty=False):
                answered = True
        if answered:
            break
    assert (answered, psutil.Process().num_fds()) == (True, before)


def test_a_probe_whose_command_cannot_start_is_no_verdict(sandboxed):
    probe = {"exec": {"command": ["no-such-program"]}, "periodSeconds": 1, "failureThreshold": 1}
    sandboxed.run(sandboxed.idler(livenessProbe=probe | {"timeoutSeconds": 20}))

    def warnings():
        return sum(event.get("count", 1) for event in sandboxed.space.events("Unhealthy"))

    until(lambda: warnings() > 1, "a second Warning")
    assert "no-such-program" in sandboxed.space.events("Unhealthy")[0]["message"]
    assert not sandboxed.space.events("Killing")
