"""Two agents with one node name and no election, each with a state directory of its own."""

import pytest

from tests.support.agents import http_get
from tests.support.waiting import until


@pytest.fixture
def start_second(process, spawn_agent):
    def start(**settings):
        config, state = process.directory / "provider.json", process.directory / "second"
        agent = spawn_agent(provider="process", provider_config=config, state_dir=state, **settings)
        agent.wait_logged("kubelet_api.listening")
        return agent

    return start


def test_a_pod_that_is_created_while_both_live_runs_once(process, start_second):
    runs, timing = process.directory / "runs", {"lease_renew_interval": "2s"}
    process.start(timing)
    until(lambda: process.space.api.lease(process.space.name), "the first agent's lease")
    second = start_second(**timing)
    process.run(process.sh(f"echo run >> {runs}; sleep 2"), restartPolicy="Never")
    process.space.wait_phase("Succeeded")
    assert runs.read_text() == "run\n"
    assert (second.wait(30), "keeps renewing" in second.output) == (1, True)


def test_a_running_pod_is_left_alone_by_a_second_agent_and_by_its_restart(process, start_second):
    space, go = process.space, process.directory / "go"
    process.start({"lease_renew_interval": "2s"})
    process.run(process.sh(f"until [ -e {go} ]; do sleep 0.1; done"), restartPolicy="Never")
    before = space.wait_ready()

    second = start_second(lease_renew_interval="200ms")
    space.api.renewals(space.name, 3)
    second.kill()
    assert space.pod() == before
    restarted = start_second(lease_renew_interval="200ms")
    assert restarted.wait(30) == 1
    assert space.pod() == before
    assert "another agent" in restarted.wait_logged("pods.waiting")["cause"]
    go.touch()
    space.wait_phase("Succeeded")


def test_a_second_agent_is_ready_while_it_waits_so_that_a_rolling_update_goes_on(
    process, start_second
):
    process.start().wait_logged("node.ready")
    until(lambda: process.space.api.lease(process.space.name), "the first agent's lease")
    second = start_second(metrics_addr="127.0.0.1:0", lease_renew_interval="1s")
    second.wait_logged("pods.waiting")
    port = second.wait_logged("health.listening")["port"]
    until(lambda: http_get(port, "/readyz")[0] == 200, "the second agent to be ready")
    process.agent.terminate()
    second.wait_logged("pods.wait_ended", timeout=15)  # well within the lease's 40 s
    assert process.agent.wait(10) == 0
    second.terminate()  # the lease of a killed agent would keep the next one waiting
    assert second.wait(30) == 0
