"""The restart action `RestartAllContainers`, which no API server of the tests has yet."""

from dataclasses import replace
from datetime import UTC, datetime

from vknode import Ended, Run, Running
from vknode.containers import transitions
from vknode.containers.adoption import adopted
from vknode.containers.state import Alive, Preparing, Suspected, attempt_of
from vknode.pods.status.containers import StatusContext
from vknode.pods.status.pod import pod_status
from vknode.system.clock import Now

NOW = Now(1000, datetime(2030, 1, 1, tzinfo=UTC))
RULE = {"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [88]}}
NAMES = ("init", "done", "worker", "watcher")


class Pod:
    """This plays the runtime for a pod that never restarts, except by the watcher's rule."""

    def __init__(self):
        specs = [{"name": name, "image": "i"} for name in NAMES]
        specs[3] |= {"restartPolicy": "Never", "restartPolicyRules": [RULE]}
        spec = {"restartPolicy": "Never", "initContainers": specs[:1], "containers": specs[1:]}
        self.manifest = {"metadata": {}, "spec": spec, "status": {}}
        self.meet_a_new_agent()

    def meet_a_new_agent(self):
        run = Run(key="k", manifest=self.manifest)
        self.containers = replace(adopted(run, (), 0, NOW, probes=False), may_start=True)
        self.containers = self.containers.advanced(NOW)

    def report(self, name, report):
        position = NAMES.index(name)
        state = self.containers.states[position]
        if isinstance(state, Preparing):
            state = Suspected(state.idle, attempt_of(state) + 1)
        state = transitions.reported(state, report, frozenset(), NOW)
        self.containers = self.containers.with_state(position, state).advanced(NOW)
        context = StatusContext("p", "2030-01-01T00:00:00Z", 0)
        status = pod_status(self.manifest, self.containers.report(()), None, context, ())
        self.manifest["status"] = status

    def tasks(self):
        tasks = self.containers.tasks(NOW)
        return [(task.kind, NAMES[task.position]) for task in tasks if task.kind != "wake"]

    def condition(self):
        conditions = self.manifest["status"]["conditions"]
        return next(
            entry["status"] for entry in conditions if entry["type"] == "AllContainersRestarting"
        )

    def run_until_the_watcher_exits(self, code):
        self.report("init", Ended(exit_code=0))
        self.report("done", Ended(exit_code=0))
        self.report("worker", Running())
        self.report("watcher", Running())
        self.report("watcher", Ended(exit_code=code))


def test_all_containers_are_killed_and_then_run_again_from_the_first_init_container():
    pod = Pod()
    pod.run_until_the_watcher_exits(88)
    assert (pod.tasks(), pod.condition()) == ([("stop", "worker")], "True")
    assert pod.containers.states[2].kill.abrupt

    pod.report("worker", Ended(exit_code=137))
    assert (pod.tasks(), pod.condition()) == ([("start", "init")], "False")
    pod.report("init", Ended(exit_code=0))
    assert pod.tasks() == [("start", name) for name in NAMES[1:]]
    for name in NAMES[1:]:
        pod.report(name, Running())
    statuses = pod.manifest["status"]["containerStatuses"]
    assert [(status["restartCount"], status["ready"]) for status in statuses] == [(1, True)] * 3
    assert pod.tasks() == []


def test_a_new_agent_carries_on_with_the_restart():
    pod = Pod()
    pod.run_until_the_watcher_exits(88)
    pod.meet_a_new_agent()
    assert pod.tasks() == [("stop", "worker")]

    pod.report("worker", Ended(exit_code=137))
    pod.report("init", Running())
    pod.meet_a_new_agent()
    assert pod.tasks() == []
    pod.report("init", Ended(exit_code=0))
    assert pod.tasks() == [("start", name) for name in NAMES[1:]]


def test_another_exit_code_restarts_nothing():
    pod = Pod()
    pod.run_until_the_watcher_exits(1)
    assert (pod.tasks(), pod.condition()) == ([], "False")
    assert isinstance(pod.containers.states[2], Alive)
