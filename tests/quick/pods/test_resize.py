"""In-place resizing on the mock, with a real API server."""

import threading

import anyio
import pytest

from tests.support.api import condition
from tests.support.space import container, status_of
from tests.support.waiting import until
from vknode import MockProvider


@pytest.fixture(autouse=True)
def _can_resize(api):
    if int(api.get("/version")["minor"]) < 33:
        pytest.skip("this version of Kubernetes has no in-place resize")


def resize(space, name, **resources):
    spec = {"containers": [{"name": "main", "resources": resources}]}
    space.api.patch(f"{space.path('pods', name)}/resize", {"spec": spec})


def pending_for(reason):
    return lambda pod: condition(pod, "PodResizePending").get("reason") == reason


def has(bound, resource, amount):
    def check(pod):
        is_settled = not condition(pod, "PodResizePending") and not condition(
            pod, "PodResizeInProgress"
        )
        return is_settled and status_of(pod)["resources"][bound][resource] == amount

    return check


@pytest.mark.parametrize("strict", [False, True])
def test_a_resize_is_carried_out_or_waits_for_room_or_can_never_fit(space, start_agent, strict):
    agent = start_agent(provider_config={"cpu": 2, "strict": strict})
    for name in ("p", "other"):
        space.run(name, containers=[container(resources={"requests": {"cpu": "900m"}})])
        space.wait_ready(name)

    resize(space, "p", requests={"cpu": "1"})
    pod = space.wait(has("requests", "cpu", "1"), "the resize")
    assert status_of(pod)["allocatedResources"] == {"cpu": "1"}

    resize(space, "p", requests={"cpu": "3"})
    space.wait(pending_for("Infeasible"), "Infeasible")
    agent.stop()  # the next one must not count what was never granted
    start_agent(provider_config={"cpu": 2, "strict": strict})
    resize(space, "other", requests={"cpu": "1"})
    space.wait(has("requests", "cpu", "1"), "the other's resize", "other")

    resize(space, "p", requests={"cpu": "1500m"})
    pod = space.wait(pending_for("Deferred"), "Deferred")
    assert status_of(pod)["allocatedResources"] == {"cpu": "1"}
    space.delete("other")
    pod = space.wait(has("requests", "cpu", "1500m"), "the room to be used", timeout=20)
    assert status_of(pod)["restartCount"] == 0


def test_a_memory_limit_below_the_usage_is_an_error_until_it_is_raised(space, start_agent):
    start_agent()
    resources = {"requests": {"memory": "2Mi"}, "limits": {"memory": "64Mi"}}
    space.run(containers=[container(resources=resources)])
    space.wait_ready()
    resize(space, "p", limits={"memory": "8Mi"})
    pod = space.wait(lambda pod: condition(pod, "PodResizeInProgress").get("reason"), "the error")
    assert "it uses 16777216 bytes" in condition(pod, "PodResizeInProgress")["message"]
    assert status_of(pod)["resources"]["limits"] == {"memory": "64Mi"}
    resize(space, "p", limits={"memory": "32Mi"})
    assert status_of(space.wait(has("limits", "memory", "32Mi"), "the resize"))["restartCount"] == 0


def test_a_new_agent_grants_no_resize_that_waits_for_room(space, start_agent):
    agent = start_agent(provider_config={"cpu": 4})
    for name, cpu in (("a", "1"), ("b", "3")):
        space.run(name, containers=[container(resources={"requests": {"cpu": cpu}})])
        space.wait_ready(name)
    resize(space, "a", requests={"cpu": "3"})
    space.wait(pending_for("Deferred"), "Deferred", "a")
    agent.stop()
    start_agent(provider_config={"cpu": 4})
    resize(space, "b", requests={"cpu": "2"})
    space.wait(has("requests", "cpu", "2"), "the other's resize", "b")
    assert pending_for("Deferred")(space.pod("a"))


@pytest.mark.parametrize(("asked", "given"), [("1", 1), ("200", 0.1)])
def test_a_resize_during_a_pull_is_decided_and_carried_out(space, start_agent, asked, given):
    pulling = threading.Event()
    may_finish = threading.Event()
    limits = []

    class SlowPull(MockProvider):
        async def pull(self, run, pod):
            pulling.set()
            await anyio.to_thread.run_sync(may_finish.wait, 30)

        async def start(self, run, pod):
            limits.append(pod.container("main").limits["cpu"])
            return await super().start(run, pod)

        async def resize(self, run, pod):
            limits.append(pod.container("main").limits["cpu"])

    start_agent(SlowPull)
    space.run(containers=[container(resources={"limits": {"cpu": "100m"}})])
    assert pulling.wait(30)
    resize(space, "p", limits={"cpu": asked}, requests={"cpu": asked})
    space.wait(lambda pod: pod["status"].get("observedGeneration") == 2, "the edit to be seen")
    may_finish.set()
    space.wait_ready()
    until(lambda: limits[-1] == given, "the container to have what was granted")
    shown = {"cpu": "1" if given == 1 else "100m"}
    pod = space.wait(lambda pod: status_of(pod)["resources"]["limits"] == shown, "the status")
    assert pending_for("Infeasible")(pod) == (asked == "200")
