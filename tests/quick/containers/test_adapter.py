import anyio

from tests.support.space import container
from vknode import Ended, PermanentError, RetryLater, Running

MAIN = [container()]


def sidecar(name):
    return container(name, restartPolicy="Always")


async def test_init_containers_run_in_order_and_a_sidecar_lets_the_next_begin(bench):
    bench.scripts = {"first": [(3, 0)], "second": [(2, 0)]}
    inits = [container("first"), sidecar("side"), container("second")]
    async with bench.pod(initContainers=inits, containers=MAIN):
        await anyio.sleep(60)
    assert bench.order("start") == [(0, "first"), (3, "side"), (3, "second"), (5, "main")]


async def test_a_crash_loop_backs_off_to_five_minutes_and_ten_good_minutes_reset_it(bench):
    bench.scripts = {"main": [*[(1, 1)] * 8, (600, 1), (1, 1)]}
    async with bench.pod(containers=MAIN):
        await anyio.sleep(5)
        main = bench.state.containers["main"]
        assert (main.reason, main.restarts, main.previous.exit_code) == ("CrashLoopBackOff", 1, 1)
        await anyio.sleep(1530)
    assert bench.times("start", "main") == [0, 1, 12, 33, 74, 155, 316, 617, 918, 1518, 1529]
    assert len(bench.containers) == 2


async def test_a_container_that_is_never_seen_running_has_its_image_id_in_a_back_off(bench):
    bench.scripts = {"main": [(0, 1)]}
    async with bench.pod(containers=MAIN):
        await anyio.sleep(5)
    main = bench.state.containers["main"]
    assert (main.reason, main.image_id) == ("CrashLoopBackOff", "sha256:1")


async def test_a_failed_init_container_ends_a_pod_that_never_restarts(bench):
    bench.scripts = {"init": [(1, 3)]}
    async with bench.pod(
        initContainers=[container("init")], containers=MAIN, restartPolicy="Never"
    ):
        await anyio.sleep(60)
    assert isinstance(bench.state, Ended)
    assert bench.order("start") == [(0, "init")]


async def test_sidecars_are_stopped_when_the_work_is_done(bench):
    bench.scripts = {"main": [(2, 1), (2, 0)]}
    spec = {"restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 30}
    async with bench.pod(initContainers=[sidecar("side")], containers=MAIN, **spec):
        await anyio.sleep(60)
    assert bench.order("stop") == [(4, "side")]
    assert (type(bench.state), bench.state.containers["main"].exit_code) == (Ended, 0)


async def test_main_containers_stop_first_then_sidecars_in_reverse_within_one_grace_period(bench):
    bench.stop_takes = {"a": 2, "b": 4, "late": 3, "early": 100}
    inits, mains = [sidecar("early"), sidecar("late")], [container("a"), container("b")]
    async with bench.pod(initContainers=inits, containers=mains):
        await bench.provider.stop(bench.run, 20)
        await anyio.sleep(60)
    assert bench.order("stop") == [(0, "a"), (0, "b"), (4, "late"), (7, "early")]
    assert bench.order("kill") == [(20, "early")]
    assert bench.state.containers["early"].exit_code == 137


async def test_the_grace_period_only_shrinks(bench):
    bench.stop_takes = {"main": 100}
    async with bench.pod(containers=MAIN):
        for grace in (30, 9, 60):  # each call waits a second for the end
            await bench.provider.stop(bench.run, grace)
        await anyio.sleep(60)
    assert bench.times("kill", "main") == [10]


async def test_a_start_that_is_put_off_or_fails_counts_as_no_restart(bench):
    bench.scripts = {"main": [RetryLater("full", after=7), RuntimeError("broken"), (1000, 0)]}
    async with bench.pod(containers=MAIN):
        assert bench.state.containers["main"].message == "full"
        await anyio.sleep(7.5)
        assert (await bench.provider.observe([bench.run]))[bench.run.key].containers[
            "main"
        ].message == "broken"
        await anyio.sleep(60)
    assert bench.times("start", "main") == [0, 7, 9]
    assert (type(bench.state), bench.state.containers["main"].restarts) == (Running, 0)


async def test_a_start_that_fails_yet_takes_effect_is_adopted_and_can_be_stopped(bench):
    bench.scripts = {"main": [(1000, 0, TimeoutError())]}
    async with bench.pod(containers=MAIN):
        assert isinstance(await bench.provider.stop(bench.run, 0), Ended)
    assert (bench.times("start", "main"), bench.times("kill", "main")) == ([0], [0])


async def test_a_permanent_error_is_an_exit_with_128(bench):
    bench.scripts = {"main": [PermanentError("no such file")]}
    async with bench.pod(containers=MAIN, restartPolicy="Never"):
        main = bench.state.containers["main"]
    assert (main.exit_code, main.reason, main.message) == (128, "StartError", "no such file")


async def test_a_new_agent_finds_the_latest_attempt_even_if_the_status_lags_far_behind(bench):
    bench.scripts = {"main": [(1, 1), (1, 1), (1, 1), (1000, 0)]}
    async with bench.pod(containers=MAIN):
        await anyio.sleep(60)
    stale = {
        "containerStatuses": [
            {"name": "main", "restartCount": 0, "state": {"running": {"startedAt": None}}}
        ]
    }
    async with bench.pod(status=stale, containers=MAIN):
        await anyio.sleep(60)
    assert len(bench.times("start", "main")) == 4
    assert bench.state.containers["main"].restarts == 3
