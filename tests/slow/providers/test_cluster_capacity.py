"""What the node offers: the remote's free capacity, within its quotas."""

import pytest

from tests.support.remote import IDLE, rule, sh
from tests.support.space import Space
from tests.support.waiting import until
from vknode.providers.cluster.capacity import Capacity

pytestmark = pytest.mark.xdist_group("remote")


@pytest.fixture
def offers(api, name):
    def offers(cpu):
        until(lambda: api.node(name)["status"]["allocatable"]["cpu"] == cpu, f"{cpu} CPUs")

    return offers


def hard(**amounts):
    return {"spec": {"hard": amounts}}


def set_quota(remote, namespace, cpu):
    quota = {"metadata": {"name": "q"}, **hard(**{"requests.cpu": cpu})}
    if not remote.api.patch(f"{namespace}/resourcequotas/q", quota):
        remote.api.create(f"{namespace}/resourcequotas", quota)


def add_namespace(remote, name, **labels):
    remote.api.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
    return f"/api/v1/namespaces/{name}"


def test_capacity_is_what_others_leave_free(space, burst, remote, offers, name):
    space.run(containers=sh(IDLE, resources={"requests": {"cpu": "1"}}))
    space.wait_ready()
    other = Space(remote.api, name)
    other.run(nodeName="vknode", containers=sh(IDLE, resources={"requests": {"cpu": "2500m"}}))
    offers("5500m")
    other.clear()
    offers("8")


def test_quotas_limit_capacity_once_they_may_be_read(space, burst, remote, offers, name, logs):
    space.run(containers=sh(IDLE, resources={"requests": {"cpu": "1"}}))
    space.wait_ready()
    set_quota(remote, burst.namespace, "4")
    set_quota(remote, add_namespace(remote, f"{name}-foreign"), "1")
    assert "resourcequotas" in logs.named("remote.quotas_ignored")[0]["hint"]
    offers("8")
    burst.grant(rule("list watch", "resourcequotas"))
    offers("4")
    set_quota(remote, burst.namespace, "2")
    offers("2")

    owner = {"vknode/owner": burst.pod()["metadata"]["labels"]["vknode/owner"]}
    set_quota(remote, add_namespace(remote, f"{name}-second", **owner), "3")
    offers("5")

    add_namespace(remote, f"{name}-unlimited", **owner)
    burst.grant(rule("list", "namespaces"))
    burst.agent.stop()
    burst.start()
    offers("8")


@pytest.mark.parametrize(
    ("quotas", "offered"),
    [
        ({"a": [hard(cpu="4"), hard(**{"limits.cpu": "3"})]}, {"cpu": "3000m"}),
        ({"a": [hard(cpu="99", memory="0")]}, {"memory": "0"}),
        (
            {"a": [hard(**{"count/pods": "5", "requests.x.io/gpu": "1"})]},
            {"pods": "5", "x.io/gpu": "1"},
        ),
        ({"a": [hard(cpu="4", pods="1")], "b": [hard(cpu="2")]}, {"cpu": "6000m"}),
        ({"a": [hard(cpu="4")], "b": []}, {}),
        ({"shared": [hard(cpu="4")]}, {"cpu": "3000m"}),
        ({"a": [{"spec": {"hard": {"pods": "0"}, "scopes": ["BestEffort"]}}]}, {}),
        ({"a": [{}, hard(**{"requests.storage": "1", "secrets": "1"})]}, {}),
    ],
)
def test_a_resource_is_limited_to_the_sum_of_the_strictest_quotas(quotas, offered):
    capacity, ready = Capacity(), [{"type": "Ready", "status": "True"}]
    allocatable = {"cpu": "17", "memory": "64", "pods": "11", "x.io/gpu": "2"}
    capacity.update_node(
        "n", {"spec": {}, "status": {"conditions": ready, "allocatable": allocatable}}
    )
    containers = [{"resources": {"requests": {"cpu": "1"}}}]
    capacity.update_pod("shared/theirs", {"spec": {"nodeName": "n", "containers": containers}})
    assert capacity.free(quotas) == allocatable | {"cpu": "16000m", "pods": "10"} | offered
