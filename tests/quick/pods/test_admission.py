"""`enforces_capacity`, for pods that name their node."""

from tests.support.capacity import Bounded, asking
from tests.support.space import container, waiting
from tests.support.waiting import until


def test_of_pods_that_come_at_once_only_those_that_fit_run(space, start_agent):
    for name in "abcd":
        space.run(name, containers=asking(cpu="400m"))
    start_agent(Bounded, capacity="cpu=1")

    def outcomes():
        return sorted(pod["status"].get("reason") or pod["status"]["phase"] for pod in space.pods())

    until(lambda: outcomes() == ["OutOfcpu", "OutOfcpu", "Running", "Running"], "the outcomes")
    rejected = next(pod for pod in space.pods() if pod["status"]["phase"] == "Failed")
    assert "requested: 400, used: 800, capacity: 1000" in rejected["status"]["message"]
    assert "containerStatuses" not in rejected["status"]
    until(lambda: len(space.events("OutOfcpu")) == 2, "the Events")
    space.delete(rejected["metadata"]["name"])
    space.wait_gone(rejected["metadata"]["name"])


def test_a_finished_pod_takes_no_room_and_an_adopted_one_keeps_its_own(space, start_agent):
    agent = start_agent(Bounded, capacity="pods=1")
    space.run("done", {"annotations": {"mock.vknode/run-for": "0.1"}}, restartPolicy="Never")
    space.wait_phase("Succeeded", "done")
    space.run("running")
    space.wait_ready("running")
    agent.stop()
    space.run("a-third")
    start_agent(Bounded, capacity="pods=1")
    assert space.wait_phase("Failed", "a-third")["status"]["reason"] == "OutOfpods"
    assert space.pod("running")["status"]["phase"] == "Running"


def test_a_pod_that_needs_a_device_waits_until_the_node_has_one(space, start_agent):
    agent = start_agent(Bounded)
    space.run(containers=asking(**{"example.com/gpu": "1"}))
    assert waiting(space.wait_reason("Refused"))["message"] == "the node has no example.com/gpu"
    agent.stop()
    start_agent(Bounded, capacity="example.com/gpu=1", full_resync_period="1s")
    space.wait_ready()


def test_by_default_nothing_is_enforced(space, start_agent):
    start_agent(capacity="cpu=1")
    space.run(containers=asking(cpu="2"), nodeSelector={"disk": "ssd"})
    space.wait_ready()


def test_plain_init_containers_of_two_pods_may_name_one_host_port(space, start_agent):
    start_agent(Bounded)
    ports = [{"containerPort": 80, "hostPort": 8080}]
    for name in ("first", "second"):
        space.run(name, initContainers=[container("init", ports=ports)])
        space.wait(lambda pod: pod["status"]["phase"] != "Pending", "its admission", name)
        assert space.pod(name)["status"]["phase"] == "Running"
