"""Real processes under churn, through the faults of a host. A test's id is its seed."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from random import Random

import psutil
import pytest

from tests.faults.seeds import SEEDS
from tests.support.disks import filled, small_disk
from tests.support.space import status_of, terminated, waiting
from tests.support.waiting import until

PODS = int(os.environ.get("PODS", 50))


class Churn:
    def __init__(self, host, random):
        self.host, self.space, self.random = host, host.space, random
        self.count, self.harmless = 0, True
        self.runs = host.directory / "runs"
        self.runs.mkdir()

    def go(self, steps):
        for _ in range(steps):
            if self.random.random() < 0.4 and (pods := self.space.pods()):
                name = self.random.choice(pods)["metadata"]["name"]
                self.space.delete(name, grace=self.random.choice([None, 0]))
            else:
                self._create(self.random.choice(["Never", "OnFailure", "Always"]))
            time.sleep(0.1)

    def settle(self):
        until(lambda: all(map(self._is_settled, self.space.pods())), "the pods to settle", 90)
        for file in self.runs.iterdir():
            if file.name.startswith("never") or (self.harmless and "onfailure" in file.name):
                assert file.read_text() in ("", "run\n"), f"{file.name} ran twice"
        failed = [pod for pod in self.space.pods() if pod["status"]["phase"] == "Failed"]
        assert not (self.harmless and failed), terminated(failed[0])

    def clear(self):
        """Nothing is left, and the next round is judged by itself."""
        self.space.clear()
        until(lambda: not self.host.processes(), "the workloads to go")
        for file in self.runs.iterdir():
            file.unlink()
        self.harmless = True

    def faults(self):
        return {
            "disk full": lambda: filled(self.host.state),
            "kill -9": self._agent_killed,
            "shim killed": self._shims_killed,
            "state directory removed": self._state_removed,
        }

    def _create(self, policy):
        self.count += 1
        name, seconds = f"{policy.lower()}-{self.count}", 600 if policy == "Always" else 0.5
        script = f"echo run >> {self.runs}/{name}; setsid sleep 600 & sleep {seconds}"
        spec = {"restartPolicy": policy, "terminationGracePeriodSeconds": 1}
        self.host.run(self.host.sh(script), name=name, **spec)

    def _is_settled(self, pod):
        if "deletionTimestamp" in pod["metadata"]:
            return False
        if waiting(pod).get("reason") == "CrashLoopBackOff":
            return not self.harmless
        if pod["spec"]["restartPolicy"] == "Always":
            return status_of(pod).get("ready")
        return pod["status"]["phase"] in ("Succeeded", "Failed")

    @contextmanager
    def _agent_killed(self):
        self.host.agent.kill()
        yield
        self.host.start()

    @contextmanager
    def _shims_killed(self):
        self.harmless = False
        for file in self.host.state.glob("processes/*/status.json"):
            with suppress(OSError, psutil.Error):
                shim = psutil.Process(json.loads(file.read_text())["shim"])
                if shim.cwd() == str(file.parent):
                    shim.send_signal(signal.SIGKILL)
        yield

    @contextmanager
    def _state_removed(self):
        self.harmless = False
        subprocess.run(["rm", "-rf", self.host.state], stderr=subprocess.DEVNULL)
        yield


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "state", "8m") as disk:
        yield disk


@pytest.mark.parametrize("seed", SEEDS, ids="seed-{}".format)
def test_processes_converge_after_the_faults_of_a_host(seed, disk, process):
    random = Random(seed)
    process.start({"full_resync_period": "2s"})
    churn = Churn(process, random)
    faults = churn.faults()
    for names in (["disk full"], random.sample(sorted(faults), len(faults))):
        print(f"SEEDS={seed}: {names}")
        for name in names:
            churn.go(6)
            with faults[name]():
                churn.go(8)
        churn.settle()
        churn.clear()


def test_short_pods_with_probes_leave_nothing_behind(process):
    """PODS=1000 runs more of them."""
    agent, space = psutil.Process(process.start().pid), process.space
    probe = {"exec": {"command": ["true"]}, "periodSeconds": 1}

    def wave(names):
        for name in names:
            process.run(
                process.sh("sleep 1", readinessProbe=probe), name=name, restartPolicy="Never"
            )
        for name in names:
            space.wait_phase("Succeeded", name, 120)
            space.delete(name)
        until(lambda: not space.pods(), "the pods to go", 120)

    def leftovers():
        to_api = [c for c in agent.net_connections() if c.raddr and c.raddr.port == space.api.port]
        shims = [
            found
            for found in psutil.process_iter(["cwd"])
            if (found.info["cwd"] or "").startswith(str(process.state))
        ]
        files = sorted([*process.state.glob("*"), *process.state.glob("*/*")])
        return agent.num_fds() - len(to_api), process.processes(), shims, files

    until(lambda: (process.state / "pods").exists(), "the state directory")
    space.api.wait_ready(space.name)
    before = leftovers()
    for first in range(0, PODS, 25):
        wave([f"p{number}" for number in range(first, min(first + 25, PODS))])
    try:
        until(lambda: leftovers() == before, "all to be as before")
    finally:
        print(before, leftovers())
