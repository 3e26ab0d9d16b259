"""The pod controller and the pod worker under any order of edits, answers, errors and crashes.

Time is virtual, and a crash keeps only what is stored.
"""

import asyncio
from datetime import UTC, datetime, timedelta

import anyio
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from tests.model.world import BackEnd, Faults, SingleContainers, Store, WholePods, agent
from tests.support.space import container
from tests.support.virtual_time import VirtualTimeLoop
from vknode import Ended, PermanentError, RetryLater, Running, Waiting, clock
from vknode.kube.errors import ApiError
from vknode.kube.objects import container_statuses_of, is_terminal
from vknode.provider_client import PingResult

SHAPES = [
    {"containers": [container("a")]},
    {"containers": [container("a"), container("b")]},
    {"containers": [container("a")], "activeDeadlineSeconds": 20},
    {
        "initContainers": [container("init"), container("side", restartPolicy="Always")],
        "containers": [container("a", lifecycle={"preStop": {"sleep": {"seconds": 3}}})],
    },
]
ANYWHERE = ["crash", 0.5, 8, 60]
ERRORS = [*ANYWHERE, RuntimeError("broken"), SystemExit(3)]
REFUSALS = [RetryLater("full", after=0.3), RetryLater("full", after=9), PermanentError("never")]
NONSENSE = ["RUNNING", Running(addresses=["nowhere"], started_at=1.5), Waiting(restarts=-1)]
FAULTS = [
    *(
        (step, fault)
        for step in ("write", "after write")
        for fault in ("crash", 2, ApiError(0, "no answer"))
    ),
    *(("start", fault) for fault in (*ERRORS, *REFUSALS)),
    *((step, fault) for step in ("after start", "observe") for fault in (*ERRORS, *NONSENSE)),
    *((step, fault) for step in ("stop", "after stop", "remove", "update") for fault in ERRORS),
]
ENDS = [
    Ended(exit_code=0),
    Ended(exit_code=1),
    Ended(exit_code="0"),
    Ended(exit_code=0, failure="TimeLimit"),
]
PARTS = [Running(containers={name: Ended(exit_code=0)}) for name in ("a", "init")]
ANY = st.integers(0, 5)
PAUSES = st.sampled_from([0, 0.01, 1, 4, 15])


class Cluster(RuleBasedStateMachine):
    def __init__(self, kind, crashes):
        super().__init__()
        self.loop, self.crashes = VirtualTimeLoop(noop_cycles=0), crashes
        self.faults = Faults(self.crash)
        self.store, self.back_end = Store(self.faults), BackEnd(self.faults)
        self.kind = self.back_end.provider(kind, max_concurrent_starts=2)
        self.policies, self.healthy, self.agent = {}, True, None
        self.task = self.loop.create_task(self.keep_an_agent_running())

    async def keep_an_agent_running(self):
        while True:
            async with agent(self.store, self.kind, healthy=self.healthy) as self.agent:
                await anyio.sleep_forever()

    def crash(self):
        self.loop.call_soon(self.agent.scope.cancel)

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        if self.task.done():
            self.task.result()

    def pick(self, among, index):
        return [*among][index % len(among)] if among else None

    @initialize(
        ignores_term=st.booleans(), lag=st.sampled_from([0, 0, 0.7]), shape=st.sampled_from(SHAPES)
    )
    def begin(self, ignores_term, lag, shape):
        self.back_end.ignores_term, self.store.lag = ignores_term, lag
        self.wait(1)
        self.create("OnFailure", shape, [], 1)

    @rule(
        policy=st.sampled_from(["Never", "Never", "OnFailure", "Always"]),
        shape=st.sampled_from(SHAPES),
        faults=st.lists(st.sampled_from(FAULTS), max_size=3),
        pause=PAUSES,
    )
    def create(self, policy, shape, faults, pause):
        for step, fault in faults:
            self.faults[step].append(fault)
        name = f"p{len(self.policies)}"
        self.policies[name] = policy
        self.store.create(name, policy, **shape)
        self.wait(pause)

    @rule(index=ANY, grace=st.sampled_from([0, 2, 30]), pause=PAUSES)
    def delete(self, index, grace, pause):
        if name := self.pick(self.store.pods, index):
            self.store.ask_to_delete(name, grace)
        self.wait(pause)

    @rule(index=ANY, pause=PAUSES)
    def edit(self, index, pause):
        """A new image replaces a container, so a pod that may run only once gets a label."""
        if pod := self.pick(self.store.pods.values(), index):
            word, spec = f"v{len(self.store.history)}", pod["spec"]
            if spec["restartPolicy"] != "Never":
                spec = spec | {"containers": [c | {"image": word} for c in spec["containers"]]}
            self.store.put(
                pod | {"metadata": pod["metadata"] | {"labels": {"v": word}}, "spec": spec}
            )
        self.wait(pause)

    @rule(index=ANY, state=st.sampled_from([*ENDS, *PARTS, None]), hint=st.booleans(), pause=PAUSES)
    def change_a_run(self, index, state, hint, pause):
        runs = self.back_end.runs
        if key := self.pick([key for key in runs if not isinstance(runs[key], Ended)], index):
            if state:
                runs[key] = state
            elif self.may_vanish(key):
                del runs[key]
            if hint:
                self.agent.provider.declared.context.changed(key)
        self.wait(pause)

    @rule(part=st.sampled_from(PARTS), end=st.sampled_from(ENDS[1::-1]), pause=PAUSES)
    def every_run_ends_a_part_at_a_time(self, part, end, pause):
        runs = self.back_end.runs
        for state, wait in ((part, 4), (end, pause)):
            runs |= {key: state for key in runs if not isinstance(runs[key], Ended)}
            self.wait(wait)

    def may_vanish(self, key):
        """A runtime promises to keep a container. We can allow for its loss once it is shown."""
        pod, name = self.back_end.owners[key]
        shown = container_statuses_of(self.store.pods.get(pod)).get(name, {}).get("state", {})
        return not name or "running" in shown

    @rule(fault=st.sampled_from(FAULTS), times=st.sampled_from([1, 1, 4]))
    def plan_a_fault(self, fault, times):
        self.faults[fault[0]] += [fault[1]] * times

    @rule(healthy=st.booleans(), pause=PAUSES)
    def ping(self, healthy, pause):
        self.healthy = healthy
        self.loop.call_soon(self.agent.provider.health.set, PingResult(healthy, "down"))
        self.wait(pause)

    @rule(pause=PAUSES)
    def restart_the_agent(self, pause):
        self.crash()
        self.wait(pause)

    @invariant()
    def a_pod_that_never_restarts_starts_at_most_once(self):
        starts = self.back_end.starts.items()
        assert not [
            key
            for key, n in starts
            if n > 1 and self.policies[key[0]] == "Never" and key[1] != "side"
        ]

    @invariant()
    def every_status_is_acceptable_and_none_takes_back_an_end(self):
        assert self.store.violations == []

    @invariant()
    def vknode_itself_raises_nothing(self):
        assert self.crashes() == []

    def teardown(self):
        try:
            self.once_faults_stop_pods_are_right_and_deleted_ones_leave_nothing()
        finally:
            self.task.cancel()
            self.loop.run_until_complete(asyncio.wait([self.task]))
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
            self.loop.close()

    def once_faults_stop_pods_are_right_and_deleted_ones_leave_nothing(self):
        self.faults.clear()
        self.ping(True, 200)
        alive = [key for key, state in self.back_end.runs.items() if not isinstance(state, Ended)]
        for name, pod in self.store.pods.items():
            assert "deletionTimestamp" not in pod["metadata"]
            assert is_terminal(pod) != any(self.back_end.owners[key][0] == name for key in alive)
        for _ in list(self.store.pods):
            self.delete(0, 2, 30)
        self.wait(70)
        assert (self.store.pods, self.back_end.runs, self.agent.pods._pods) == ({}, {}, {})
        assert not getattr(self.agent.provider.declared, "workers", None)
        self.a_pod_that_never_restarts_starts_at_most_once()
        self.every_status_is_acceptable_and_none_takes_back_an_end()
        self.vknode_itself_raises_nothing()


@pytest.mark.parametrize("kind", [WholePods, SingleContainers])
def test_any_history_keeps_the_invariants(kind, monkeypatch, logs):
    epoch = datetime(2030, 1, 1, tzinfo=UTC)
    monkeypatch.setattr(
        clock, "now", lambda: epoch + timedelta(seconds=asyncio.get_running_loop().time())
    )

    def cluster():
        logs.clear()
        return Cluster(kind, lambda: logs.named("task.crashed"))

    quick = settings(
        max_examples=60, stateful_step_count=20, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(cluster, settings=quick)
