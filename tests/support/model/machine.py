"""The pod controller and the pod worker under any order of edits, answers, errors and restarts.

Time is virtual, and an agent that ends keeps only what is stored.
"""

import asyncio
from datetime import UTC, datetime, timedelta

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

from tests.support.api import condition
from tests.support.back_end import Faults
from tests.support.model.agents import LEASE, Agent, PausingLoop
from tests.support.model.world import AuditedBackEnd, Store
from tests.support.space import container
from vknode import Ended, PermanentError, RetryLater, Running, Waiting
from vknode.backend.hosted import PingResult
from vknode.kube.errors import ApiError
from vknode.kube.objects import container_statuses_of, is_terminal
from vknode.system import clock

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
        self.loop, self.crashes = PausingLoop(noop_cycles=0), crashes
        self.faults = Faults(self.crash)
        self.store, self.back_end = Store(self.faults), AuditedBackEnd(self.faults)
        self.store.nodes.append("m")
        self.kind = self.back_end.provider(kind, max_concurrent_starts=2)
        self.policies, self.healthy = {}, True
        self.cut_off = set()  # the pods whose start was on record when an agent was cut off
        self.agents = []
        self.start_an_agent("first")

    @property
    def agent(self):
        return self.agents[-1].parts

    def start_an_agent(self, instance):
        self.agents.append(Agent(self.loop, self.store, self.kind, instance, healthy=self.healthy))

    def crash(self):
        """The agent starts again as soon as it has ended."""
        crashing = self.agents[-1]

        def start_again(_):
            if crashing is self.agents[-1]:
                self.note_starts_on_record()
                self.start_an_agent(crashing.instance)

        self.loop.call_soon(crashing.crash)
        crashing.task.add_done_callback(start_again)

    def note_starts_on_record(self):
        for name, pod in self.store.pods.items():
            if condition(pod, "vknode/Run").get("reason") == "Starting":
                self.cut_off.add(name)

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))
        while not self.agent:
            self.loop.run_until_complete(asyncio.sleep(0))
        if self.agents[-1].task.done():
            assert not self.agents[-1].task.result()

    def pick(self, among, index):
        return [*among][index % len(among)] if among else None

    @initialize(
        ignores_term=st.booleans(),
        watch_lag=st.sampled_from([0, 0, 0.7]),
        list_lag=st.sampled_from([0, 3]),
        shape=st.sampled_from(SHAPES),
    )
    def begin(self, ignores_term, watch_lag, list_lag, shape):
        self.back_end.ignores_term = ignores_term
        self.back_end.lag = list_lag
        self.store.lag = watch_lag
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
        node = self.pick(self.store.nodes, len(self.policies))
        self.store.create(name, policy, nodeName=node, **shape)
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
        if key := self.pick(self.back_end.live_keys(), index):
            if state:
                self.back_end.instances[key].state = state
            elif self.may_vanish(key):
                del self.back_end.instances[key]
            if hint:
                self.agent.provider.client.provider.context.changed(key)
        self.wait(pause)

    @rule(part=st.sampled_from(PARTS), end=st.sampled_from(ENDS[1::-1]), pause=PAUSES)
    def every_run_ends_a_part_at_a_time(self, part, end, pause):
        for state, wait in ((part, 4), (end, pause)):
            for key in self.back_end.live_keys():
                self.back_end.instances[key].state = state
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

    @rule(
        start_takes=st.sampled_from([8, 0.5, None]),
        into_it=st.sampled_from([1, 0.2, 0]),
        pause=PAUSES,
    )
    def restart_the_agent_gracefully(self, start_takes, into_it, pause):
        if start_takes:
            self.create("Never", SHAPES[0], [("start", start_takes)], into_it)
        stopping = self.agents[-1]
        in_time = self.loop.run_until_complete(stopping.stop_gracefully())
        if not in_time:
            self.note_starts_on_record()
        self.wait(0)
        if stopping is self.agents[-1]:  # else a planned crash has come first
            self.start_an_agent(f"agent-{len(self.agents)}")
        self.wait(0.01 + pause)

    @rule(end=st.sampled_from(ENDS[:2]), pause=PAUSES)
    def pause_the_agent_until_another_has_taken_over(self, end, pause):
        """Nothing fences off a call that is under way, so the pause comes between calls."""
        self.faults.clear()
        self.wait(0.01)
        if self.faults.delays or "n" not in self.agent.pods.nodes:
            return
        paused = self.agents[-1]
        paused.pause()
        self.note_starts_on_record()
        self.start_an_agent(f"agent-{len(self.agents)}")
        self.wait(LEASE.duration + 1)
        self.create("Never", SHAPES[0], [], 1)
        self.every_run_ends_a_part_at_a_time(PARTS[0], end, 15)
        self.create("Always", SHAPES[0], [], pause)
        self.back_end.callers.clear()
        paused.resume()
        self.wait(1)
        its_own = paused.parts.provider.client.provider
        touched = {name for caller, name in self.back_end.callers if caller is its_own}
        assert not touched & self.store.pods.keys(), "the paused agent went on"
        assert self.store.violations == [], "the paused agent went on"
        assert "another agent took over" in str(paused.task.result())

    @rule(agent_restarts=st.sampled_from(["never", "before its pods go", "after"]), pause=PAUSES)
    def delete_a_node(self, agent_restarts, pause):
        if "m" not in self.store.nodes:
            return
        self.wait(0.01)
        self.store.nodes.remove("m")
        self.agents[-1].node_deleted("m")
        self.wait(0)
        if agent_restarts == "before its pods go":
            self.restart_the_agent(pause)
        for name, pod in list(self.store.pods.items()):
            if pod["spec"]["nodeName"] == "m":
                self.store.ask_to_delete(name, 0)
        if agent_restarts == "after":
            self.crash()
        self.wait(pause)

    @invariant()
    def with_no_crash_no_pod_fails_without_having_run(self):
        has_run = {name for name, _ in self.back_end.starts}
        excused = self.cut_off | self.back_end.failed_starts
        for name, pod in self.store.pods.items():
            was_ended = "deletionTimestamp" in pod["metadata"] or pod["status"].get("reason")
            if pod["status"]["phase"] == "Failed" and not was_ended:
                assert name in has_run | excused, f"{name} has failed without having run"

    @invariant()
    def no_pod_has_two_live_runs(self):
        """One case is beyond a new agent: a container that is not listed yet, and whose attempt
        before it has left no trace either, because its start failed for good.
        """
        doubled = self.back_end.doubled
        if self.back_end.lag and len(self.agents) > 1:
            failed = self.back_end.failed_starts
            doubled = {(pod, name) for pod, name in doubled if not (name and pod in failed)}
        assert not doubled, "a pod has had two live runs"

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
            tasks = [agent.task for agent in self.agents]
            for agent in self.agents:
                if agent.held_back is not None:
                    agent.resume()
                agent.task.cancel()
            self.agents.append(None)  # so that none is started again
            _, running = self.loop.run_until_complete(asyncio.wait(tasks, timeout=60))
            assert not running, "an agent does not end"
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
            self.loop.close()

    def once_faults_stop_pods_are_right_and_deleted_ones_leave_nothing(self):
        self.faults.clear()
        self.ping(True, 380)  # longer than the longest back-off, and then a sweep
        self.with_no_crash_no_pod_fails_without_having_run()
        alive = [key for key, state in self.back_end.runs.items() if not isinstance(state, Ended)]
        owners = {self.back_end.owners[key][0] for key in self.back_end.runs}
        assert owners <= self.store.pods.keys(), "the back end holds a run that no pod owns"
        for name, pod in self.store.pods.items():
            assert "deletionTimestamp" not in pod["metadata"]
            assert is_terminal(pod) != any(self.back_end.owners[key][0] == name for key in alive)
        for _ in list(self.store.pods):
            self.delete(0, 2, 30)
        self.wait(70)
        assert (self.store.pods, self.back_end.runs, self.agent.pods._table.entries) == ({}, {}, {})
        assert not getattr(self.agent.pods.runner, "workers", None)
        self.a_pod_that_never_restarts_starts_at_most_once()
        self.every_status_is_acceptable_and_none_takes_back_an_end()
        self.vknode_itself_raises_nothing()
        self.no_pod_has_two_live_runs()


@pytest.fixture
def explore(monkeypatch, logs):
    epoch = datetime(2030, 1, 1, tzinfo=UTC)
    monkeypatch.setattr(
        clock, "now", lambda: epoch + timedelta(seconds=asyncio.get_running_loop().time())
    )

    def explore(kind, histories, **options):
        def cluster():
            logs.clear()
            return Cluster(kind, lambda: logs.named("task.crashed"))

        quick = settings(
            max_examples=histories,
            stateful_step_count=20,
            suppress_health_check=list(HealthCheck),
            **options,
        )
        run_state_machine_as_test(cluster, settings=quick)

    return explore
