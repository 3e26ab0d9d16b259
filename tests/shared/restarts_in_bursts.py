"""The agent is stopped in the middle of a burst of pods, again and again."""

import os
import signal

from tests.support.api import condition
from tests.support.waiting import until

BURST = 8
ROOM = {"capacity": "pods=1000"}  # each agent leaves most of its burst to the next
RESTARTS = int(os.environ.get("RESTARTS", "3"))


def every_pod_runs_once(host, number):
    """Each pod appends its name to one file. The signal comes with a burst's first start."""
    space = host.space
    (shared := host.directory / "shared").mkdir()
    shared.chmod(0o777)
    volumes = [{"name": "v", "hostPath": {"path": str(shared)}}]
    mounts = [{"name": "v", "mountPath": "/shared"}]
    names = []

    def has_begun(burst):
        pods = (pod for pod in space.pods() if pod["metadata"]["name"] in burst)
        return any(condition(pod, "vknode/Run") for pod in pods)

    def phases():
        return [pod["status"]["phase"] for pod in space.pods()]

    for restart in range(RESTARTS):
        agent = host.start(ROOM, allowHostPath=True)
        burst = [f"p{restart}-{index}" for index in range(BURST)]
        agent.send_signal(signal.SIGSTOP)  # so that it meets the whole burst at once
        for name in burst:
            script = host.sh(f"echo {name} >> /shared/runs", volumeMounts=mounts)
            host.run(script, name=name, volumes=volumes, restartPolicy="Never")
        agent.send_signal(signal.SIGCONT)
        until(lambda burst=burst: has_begun(burst), "the first start", 120)
        agent.send_signal(number)
        assert agent.wait(30) == (-number if number == signal.SIGKILL else 0)
        names += burst
    host.start(ROOM, allowHostPath=True)
    until(
        lambda: not {"Pending", "Running"} & set(phases()), "every pod to end", 60 + len(names) * 3
    )
    assert phases() == ["Succeeded"] * len(names)
    assert sorted((shared / "runs").read_text().split()) == sorted(names)
