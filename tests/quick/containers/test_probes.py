"""Probes, hooks and pulls, in virtual time."""

import asyncio

import anyio

from tests.support.space import container
from vknode import Ended, RetryLater

DEFAULTS = {"periodSeconds": 10, "timeoutSeconds": 1, "successThreshold": 1, "failureThreshold": 3}


def action(word):
    return {"exec": {"command": [word]}}


def probe(word, **fields):
    return action(word) | DEFAULTS | fields


async def slow(seconds):
    await anyio.sleep(seconds)
    return 0


async def test_readiness_starts_failed_and_follows_its_thresholds(bench):
    bench.answers["ready"] = lambda now: int(not 10 < now < 40)
    main = container(readinessProbe=probe("ready", initialDelaySeconds=5, successThreshold=2))
    async with bench.pod(containers=[main]):
        ready = []
        for second in range(100):
            await anyio.sleep_until(second + 0.5)
            ready += [second] * bench.state.containers["main"].ready
    assert (ready[0], ready[-1]) == (25, 64)
    assert (
        dict(bench.events)["Unhealthy"]
        == "The readiness probe of container main failed: exit code 1"
    )


async def test_startup_gates_liveness_whose_timeouts_kill_and_restart(bench):
    bench.answers = {"up": lambda now: int(now < 20), "alive": lambda now: slow(5)}
    main = container(startupProbe=probe("up"), livenessProbe=probe("alive"))
    async with bench.pod(containers=[main], terminationGracePeriodSeconds=30):
        await anyio.sleep(45)
    assert bench.times("exec", "alive")[:3] == [20, 30, 40]
    assert (bench.times("stop", "main"), bench.times("start", "main")) == ([41], [0, 41])


async def test_a_failed_startup_probe_ends_a_pod_that_never_restarts(bench):
    bench.answers["up"] = lambda now: 1
    async with bench.pod(containers=[container(startupProbe=probe("up"))], restartPolicy="Never"):
        await anyio.sleep(100)
    assert (type(bench.state), bench.times("exec", "up")) == (Ended, [0, 10, 20])


async def test_a_fault_of_the_back_end_is_no_verdict_on_the_container(bench):
    bench.answers["alive"] = lambda now: 1 / 0
    async with bench.pod(containers=[container(livenessProbe=probe("alive"))]):
        await anyio.sleep(100)
    assert bench.order("stop") == []


async def test_a_probe_whose_library_cancels_its_task_harms_nothing_else(bench):
    async def cancelled():
        asyncio.current_task().cancel()
        await anyio.sleep(1)

    bench.answers["ready"] = lambda now: cancelled() if now < 5 else 0
    async with bench.pod(containers=[container(readinessProbe=probe("ready"))]):
        await anyio.sleep(15)
    assert bench.state.containers["main"].ready


async def test_deletion_stops_liveness_but_not_readiness(bench):
    bench.answers, bench.stop_takes = {"alive": lambda _: 0, "ready": lambda _: 0}, {"main": 25}
    main = container(livenessProbe=probe("alive"), readinessProbe=probe("ready"))
    async with bench.pod(containers=[main]):
        await anyio.sleep(1)
        await bench.provider.stop(bench.run, 60)
        await anyio.sleep(100)
    assert (bench.times("exec", "alive"), bench.times("exec", "ready")) == ([0], [0, 10, 20])


async def test_post_start_holds_up_the_next_container_and_kills_if_it_fails(bench):
    bench.answers = {"good": lambda now: slow(7), "bad": lambda now: 1}
    mains = [container(name, lifecycle={"postStart": action(name)}) for name in ("good", "bad")]
    async with bench.pod(containers=mains, restartPolicy="Never"):
        await anyio.sleep(60)
    assert (bench.order("start"), bench.order("stop")) == ([(0, "good"), (7, "bad")], [(7, "bad")])
    assert "FailedPostStartHook" in dict(bench.events)


async def test_pre_stop_uses_up_the_grace_but_leaves_two_seconds(bench):
    bench.stop_takes = {"short": 100, "long": 100}
    mains = [
        container(name, lifecycle={"preStop": {"sleep": {"seconds": seconds}}})
        for name, seconds in (("short", 3), ("long", 100))
    ]
    async with bench.pod(containers=mains):
        await bench.provider.stop(bench.run, 10)
        await anyio.sleep(60)
    assert bench.order("stop") == [(3, "short"), (10, "long")]
    assert bench.order("kill") == [(10, "short"), (12, "long")]


async def test_a_new_agent_keeps_the_published_readiness_and_repeats_no_hook(bench):
    bench.answers = {"ready": lambda now: 0, "hook": lambda now: 0}
    main = container(readinessProbe=probe("ready"), lifecycle={"postStart": action("hook")})
    async with bench.pod(containers=[main]):
        await anyio.sleep(5)
    bench.answers["ready"] = lambda now: 1
    running = {"name": "main", "ready": True, "started": True, "state": {"running": {"": ""}}}
    async with bench.pod(status={"containerStatuses": [running]}, containers=[main]):
        await anyio.sleep(5)
        assert bench.state.containers["main"].ready
    assert bench.times("exec", "hook") == [0]


async def test_pulls_back_off_and_a_new_image_is_tried_at_once(bench):
    bench.faults["pull"] = [OSError("no such image")] * 4
    async with bench.pod(containers=[container()]):
        assert bench.state.containers["main"].reason == "ErrImagePull"
        await anyio.sleep(80)
        assert bench.state.containers["main"].reason == "ImagePullBackOff"
        bench.edit(containers=[container(image="other")])
        await anyio.sleep(5)
    assert (bench.times("pull", "main"), bench.times("start", "main")) == (
        [0, 10, 30, 70, 80],
        [80],
    )


async def test_deletion_does_not_wait_for_a_pull(bench):
    bench.faults["pull"] = [1000]
    async with bench.pod(containers=[container()]):
        assert isinstance(await bench.provider.stop(bench.run, 30), Ended)
    assert bench.order("start") == []


async def test_a_runtime_that_always_says_now_causes_no_busy_loop(bench):
    bench.scripts = {"main": [RetryLater(after=0)]}
    async with bench.pod(containers=[container()]):
        await anyio.sleep(5)
    assert 5 < len(bench.order("start")) < 60


async def test_a_pre_empted_container_takes_its_pod_along(bench, monkeypatch):
    async with bench.pod(containers=[container("a"), container("b")]):
        taken = {key: Ended(preempted=True) for key in bench.containers if key.endswith("-0-0")}
        usual = bench.runtime._state
        monkeypatch.setattr(
            bench.runtime, "_state", lambda self, run: taken.get(run.key) or usual(self, run)
        )
        await anyio.sleep(30)
    assert (bench.state.preempted, bench.order("start")) == (True, [(0, "a"), (0, "b")])


async def test_an_exec_probe_has_literal_variables_expanded_and_a_hook_has_not(bench):
    bench.answers = {"yes": lambda now: 0, "$(WORD)": lambda now: 0}
    checks = {"readinessProbe": probe("$(WORD)"), "lifecycle": {"postStart": action("$(WORD)")}}
    async with bench.pod(containers=[container(env=[{"name": "WORD", "value": "yes"}], **checks)]):
        await anyio.sleep(5)
    assert bench.order("exec") == [(0, "$(WORD)"), (0, "yes")]


async def test_a_probe_of_an_unknown_port_warns_and_counts_neither_way(bench):
    main = container(livenessProbe={"tcpSocket": {"port": "nope"}} | DEFAULTS)
    async with bench.pod(containers=[main]):
        await anyio.sleep(100)
    assert bench.order("stop") == []
    assert "no port named 'nope'" in dict(bench.events)["Unhealthy"]


async def test_all_pre_stop_hooks_begin_at_once_and_only_a_sidecars_signal_waits(bench):
    bench.answers, bench.stop_takes = {"hook": lambda now: 0}, {"main": 3}
    side = container("side", restartPolicy="Always", lifecycle={"preStop": action("hook")})
    async with bench.pod(initContainers=[side], containers=[container()]):
        await bench.provider.stop(bench.run, 30)
        await anyio.sleep(60)
    assert (bench.times("exec", "hook"), bench.order("stop")) == ([0], [(0, "main"), (3, "side")])
