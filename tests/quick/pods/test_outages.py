"""Work that the back end keeps running is not evicted while its agent is away."""

import pytest

from tests.support.cloud import Cloud
from tests.support.tolerations import NOT_READY, UNREACHABLE, toleration
from vknode.pods.outages import lasting_tolerations


def limits(pod):
    return [one.get("tolerationSeconds") for one in pod["spec"]["tolerations"][1:]]


def test_an_agent_that_may_not_patch_pods_says_so_once_and_a_later_one_protects_them(
    control_plane, space, start_agent, logs
):
    cloud = Cloud(survives_outage=True)
    as_node = start_agent(cloud.provider)
    for name in "ab":
        space.run(name, restartPolicy="Never")
        assert limits(space.wait_ready(name)) == [300, 300]
    (line,) = logs.named("pods.evictable")
    assert "patch pods" in line["hint"]
    as_node.stop()
    start_agent(cloud.provider, kubeconfig=control_plane.kubeconfig)
    space.wait(lambda pod: limits(pod) == [None, None], "the limits to go", "a")
    assert len(cloud.created) == 2


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ([{"operator": "Exists"}], 0),
        ([toleration(NOT_READY), toleration(UNREACHABLE)], 0),
        ([toleration(NOT_READY)], 1),
        ([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}], 2),
        ([{"key": NOT_READY, "effect": "NoSchedule"}, {"key": UNREACHABLE, "value": "x"}], 2),
    ],
)
def test_tolerations_are_added_only_where_none_lasts(given, added):
    pod = {"metadata": {}, "spec": {"restartPolicy": "Never", "tolerations": given}}
    wanted = lasting_tolerations(pod) or given
    assert wanted[added:] == given
    assert lasting_tolerations(pod | {"spec": pod["spec"] | {"tolerations": wanted}}) is None
