"""Restart rules per container, new sandboxes, ephemeral containers and Events, in virtual time."""

from datetime import timedelta

import anyio
import pytest

from tests.support.space import container
from vknode import Ended, PermanentError, Running, Sandbox
from vknode.backend.rules.restarts import restarts_pod
from vknode.system import clock

FOR_EVER = (10**6, 0)


def restart_on(operator, *codes):
    rule = {"action": "Restart", "exitCodes": {"operator": operator, "values": list(codes)}}
    return {"restartPolicy": "Never", "restartPolicyRules": [rule]}


@pytest.mark.parametrize(
    ("policy", "own", "starts"),
    [
        ("Always", {"restartPolicy": "Never"}, 1),
        ("Never", {"restartPolicy": "OnFailure"}, 3),
        ("Never", restart_on("In", 42), 2),
        ("Always", restart_on("NotIn", 0, 1), 2),
        ("Always", restart_on("In", 7), 1),
    ],
)
async def test_a_containers_own_rules_and_policy_come_before_the_pods(bench, policy, own, starts):
    bench.scripts = {"main": [(1, 42), (1, 1), (1, 0)]}
    async with bench.pod(containers=[container(**own)], restartPolicy=policy):
        await anyio.sleep(100)
    assert (type(bench.state), len(bench.times("start", "main"))) == (Ended, starts)


async def test_an_init_container_that_may_not_restart_ends_any_pod(bench):
    bench.scripts = {"init": [(1, 3)]}
    inits = [container("init", restartPolicy="Never")]
    async with bench.pod(initContainers=inits, containers=[container()], restartPolicy="Always"):
        await anyio.sleep(100)
    assert (type(bench.state), bench.order("start")) == (Ended, [(0, "init")])


def test_a_container_that_may_not_restart_ends_a_pod_of_any_policy():
    spec = {"restartPolicy": "Always", "containers": [container(restartPolicy="Never")]}
    assert not restarts_pod(spec, Ended(exit_code=1))
    spec = spec | {
        "containers": [container()],
        "initContainers": [container("i", restartPolicy="Never")],
    }
    assert not restarts_pod(spec, Ended(containers={"i": Ended(exit_code=1)}))
    assert restarts_pod(spec, Ended(exit_code=1, containers={"i": Ended(exit_code=0)}))


@pytest.mark.parametrize("says_so", ["address", "time"])
async def test_init_containers_run_again_in_a_new_sandbox(bench, monkeypatch, says_so):
    async def open_sandbox(self, run):
        if says_so == "address":
            return ["192.0.2.1" if anyio.current_time() < 20 else "192.0.2.2"]
        return Sandbox(started_at=began + timedelta(seconds=20 * (anyio.current_time() >= 20)))

    began = clock.now()
    monkeypatch.setattr(bench.runtime, "open_sandbox", open_sandbox)
    bench.scripts = {"init": [(3, 0)], "late": [(2, 0)], "main": [FOR_EVER, (700, 1), FOR_EVER]}
    inits = [container("init"), container("side", restartPolicy="Always"), container("late")]
    async with bench.pod(initContainers=inits, containers=[container()]):
        await anyio.sleep(20.5)
        bench.containers.clear()
        await anyio.sleep(800)
    once = [(0, "init"), (3, "side"), (3, "late"), (5, "main")]
    again = [(time + 21, name) for time, name in once]
    assert bench.order("start") == [*once, *again, (726, "main")]
    assert [reason for reason, _ in bench.events].count("SandboxChanged") == 1


async def test_a_sandbox_that_is_replaced_within_a_second_is_new(bench, monkeypatch):
    async def open_sandbox(self, run):
        return Sandbox(started_at=began + timedelta(seconds=0.5 * (anyio.current_time() >= 1)))

    began = clock.now().replace(microsecond=1000)
    monkeypatch.setattr(clock, "now", lambda: began + timedelta(seconds=anyio.current_time()))
    monkeypatch.setattr(bench.runtime, "open_sandbox", open_sandbox)
    bench.scripts = {"init": [(0.1, 0)], "main": [(2, 1), FOR_EVER]}
    async with bench.pod(initContainers=[container("init")], containers=[container()]):
        await anyio.sleep(60)
    assert len(bench.times("start", "init")) == 2


async def test_a_pod_that_never_restarts_runs_nothing_twice_in_a_new_sandbox(bench, monkeypatch):
    async def open_sandbox(self, run):
        return Sandbox(started_at=clock.now())

    monkeypatch.setattr(bench.runtime, "open_sandbox", open_sandbox)
    bench.scripts = {"init": [(3, 0)]}
    spec = {"initContainers": [container("init")], "restartPolicy": "Never"}
    async with bench.pod(containers=[container()], **spec):
        await anyio.sleep(60)
    assert bench.order("start") == [(0, "init"), (3, "main")]


async def test_an_ephemeral_container_starts_at_once_runs_once_and_ends_with_the_pod(bench):
    bench.scripts = {"init": [(20, 0)], "main": [(20, 0)], "brief": [(1, 1)]}
    spec = {"initContainers": [container("init")], "restartPolicy": "OnFailure"}
    async with bench.pod(containers=[container()], **spec):
        await anyio.sleep(5)
        bench.edit(ephemeralContainers=[container("brief"), container("shell")])
        await anyio.sleep(25)
        assert isinstance(bench.state.containers["shell"], Running)
        await anyio.sleep(30)
    assert bench.order("start") == [(0, "init"), (5, "brief"), (5, "shell"), (20, "main")]
    assert (type(bench.state), bench.order("stop")) == (Ended, [(40, "shell")])


async def test_each_container_gets_its_events_however_briefly_it_ran(bench):
    bench.scripts = {"brief": [(0, 0)], "bad": [PermanentError("no such file")]}
    mains = [container(name) for name in ("brief", "bad", "long")]
    async with bench.pod(containers=mains, restartPolicy="Never"):
        await bench.provider.stop(bench.run, 30)
        await anyio.sleep(10)
    assert sorted(bench.events) == [
        *(("Created", f"Created container: {name}") for name in ("bad", "brief", "long")),
        ("Failed", "Error: no such file"),
        ("Killing", "Stopping container long"),
        *(("Started", f"Started container {name}") for name in ("brief", "long")),
    ]
