"""Ephemeral containers and resizing, which only a live pod can get."""

import json

from tests.support.api import condition
from tests.support.space import container, status_of
from tests.support.waiting import until
from vknode import ContainerRuntime, Guards, MockProvider


def debug(control_plane, space, name, *flags):
    control_plane.kubectl("-n", space.name, "debug", "p", "--image=tools", "-c", name, *flags)


def ephemeral(pod, name):
    statuses = pod["status"].get("ephemeralContainerStatuses", ())
    return next((status["state"] for status in statuses if status["name"] == name), {})


def test_an_ephemeral_container_is_checked_by_itself_and_runs(control_plane, space, start_agent):
    class Guarded(MockProvider):
        def refusal(self, manifest):
            return Guards(namespaces=["*"]).refusal(manifest)

    agent = start_agent(Guarded)
    space.run()
    space.wait_ready()
    debug(control_plane, space, "root", "--profile=sysadmin")
    debug(control_plane, space, "plain", "--profile=baseline")
    pod = space.wait(lambda pod: "running" in ephemeral(pod, "plain"), "the ephemeral container")
    assert "allowPrivileged" in ephemeral(pod, "root")["waiting"]["message"]
    assert "plain has started" in control_plane.kubectl("-n", space.name, "logs", "p", "-cplain")
    agent.stop()

    start_agent(Guarded)
    control_plane.kubectl("-n", space.name, "set", "image", "pod/p", "main=new")
    after = space.wait(lambda pod: status_of(pod)["restartCount"], "the main container's restart")
    assert ephemeral(after, "plain") == ephemeral(pod, "plain")
    space.delete()
    space.wait_gone()


def test_a_whole_pod_provider_says_that_it_has_no_ephemeral_containers(
    control_plane, space, start_agent, cloud
):
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    debug(control_plane, space, "shell", "--profile=baseline")
    state = ephemeral(space.wait(lambda pod: ephemeral(pod, "shell"), "its status"), "shell")
    assert state["waiting"]["reason"] == "Unsupported"
    assert "does not support ephemeral containers" in state["waiting"]["message"]


def test_without_the_method_a_resize_is_infeasible_until_it_is_undone(
    control_plane, space, start_agent
):
    def resize(cpu):
        spec = {"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}
        patch = ("--subresource=resize", "--patch", json.dumps({"spec": spec}))
        control_plane.kubectl("-n", space.name, "patch", "pod/p", *patch)

    class Recording(MockProvider):
        resize = ContainerRuntime.resize

        async def start(self, run, pod):
            started_with.append(pod.container(run.container).requests["cpu"])
            return await super().start(run, pod)

    started_with = []
    agent = start_agent(Recording)
    space.run(containers=[container(resources={"requests": {"cpu": "1"}})])
    if "resources" not in status_of(space.wait_ready()):  # a server that cannot resize
        assert int(space.api.get("/version")["minor"]) < 33
        return
    resize("2")
    pod = space.wait(lambda pod: condition(pod, "PodResizePending"), "the condition")
    assert condition(pod, "PodResizePending")["reason"] == "Infeasible"
    assert status_of(pod)["resources"] == {"requests": {"cpu": "1"}}

    agent.stop()
    start_agent(Recording)
    control_plane.kubectl("-n", space.name, "set", "image", "pod/p", "main=new")
    until(lambda: started_with == [1, 1], "a restart with the first resources")
    resize("1")
    space.wait(lambda pod: not condition(pod, "PodResizePending"), "the condition to go")
