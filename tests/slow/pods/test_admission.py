"""`enforces_capacity`, for pods that name their node."""

from tests.support.api import condition
from tests.support.capacity import Bounded, asking
from tests.support.space import container


def test_a_critical_pod_preempts_the_fewest_and_least_protected_pods(space, start_agent):
    def burstable(cpu):
        return [container(resources={"requests": {"cpu": cpu}})]

    def run_critical(name, cpu, **spec):
        space.run(name, containers=burstable(cpu), priorityClassName="system-node-critical", **spec)
        return space.wait(lambda pod: pod["status"]["phase"] != "Pending", "an outcome", name)

    start_agent(Bounded, capacity="cpu=1,memory=1Gi")
    space.run("guaranteed", containers=asking(cpu="400m", memory="1Mi"))
    space.run("large", containers=burstable("400m"))
    space.run("small", containers=burstable("200m"))
    for name in ("guaranteed", "large", "small"):
        space.wait_ready(name)

    assert run_critical("too-large", "2")["status"]["phase"] == "Failed"
    assert run_critical("misplaced", "1", nodeSelector={"a": "b"})["status"]["phase"] == "Failed"
    assert run_critical("critical", "300m")["status"]["phase"] == "Running"
    victim = space.wait_phase("Failed", "large")
    assert victim["status"]["reason"] == "Preempting"
    assert condition(victim, "DisruptionTarget")["reason"] == "TerminationByKubelet"
    for name in ("guaranteed", "small"):
        assert space.pod(name)["status"]["phase"] == "Running"
