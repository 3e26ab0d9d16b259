"""Nodes that others create."""

import time
from datetime import UTC, datetime

import anyio
import pytest

from tests.support.api import LEASES, audit, condition
from tests.support.cloud import Cloud
from tests.support.leases import LeaseStore
from tests.support.space import status_of
from tests.support.waiting import until
from vknode import Broadcast, ConfigError, FatalError, MockProvider, NodeDescription, Settings
from vknode.kube.errors import ApiError
from vknode.node.lease import LeaseRenewer, LeaseTiming
from vknode.node.lease.claim import Claim, wait_for_first_lease, wait_for_silence
from vknode.podspec.values import micro_timestamp
from vknode.telemetry.failures import Throttled

KWOK = {"kwok.x-k8s.io/node": "fake"}


@pytest.fixture
def manage(control_plane, name, start_agent):
    """Starts an agent for the Nodes that are labelled `pool=NAME`."""
    admin = control_plane.kubeconfig_for(name, groups=["system:masters"])
    settings = {"kubeconfig": admin, "manage_nodes": f"pool={name}", "lease_duration": "1s"}
    return lambda provider=None, **more: start_agent(provider, **settings | more)


@pytest.fixture
def create(api, name):
    def create(annotations=None, **body):
        metadata = {"name": name, "labels": {"pool": name}, "annotations": annotations}
        return api.create("/api/v1/nodes", {"metadata": metadata, **body})

    return create


def relabel(api, name, pool):
    api.patch(f"/api/v1/nodes/{name}", {"metadata": {"labels": {"pool": pool}}})


def test_a_node_turns_ready_as_it_was_written_and_is_never_created_again(
    control_plane, api, name, space, manage, create
):
    manage(manage_nodes_annotation="kwok.x-k8s.io/node=fake")
    taint = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
    resources = {"capacity": {"cpu": "4", "pods": "9"}, "allocatable": {"cpu": "3", "pods": "9"}}
    written = create(spec={"taints": [taint]}, status=resources)
    space.run(tolerations=[{"key": "gpu", "operator": "Exists"}])
    time.sleep(1)
    assert not api.lease(name)

    api.patch(f"/api/v1/nodes/{name}", {"metadata": {"annotations": KWOK}})
    node = api.wait_ready(name)
    assert taint in node["spec"]["taints"]
    assert {key: node["status"][key] for key in resources} == resources
    ours = written["metadata"]["labels"].keys() ^ node["metadata"]["labels"].keys()
    assert ours == {"vknode/virtual"}
    space.wait_ready()
    assert "has started" in control_plane.kubectl("-n", name, "logs", "p")

    api.delete(f"/api/v1/nodes/{name}")
    until(lambda: not api.lease(name), "the lease to be collected")
    space.delete()
    space.wait_gone()
    on_nodes = (r for r in audit(control_plane, name) if "/nodes" in r["requestURI"])
    assert {request["verb"] for request in on_nodes} == {"list", "watch", "patch"}


@pytest.mark.parametrize(("capacity", "cpu"), [(None, "64"), ({"cpu": "2"}, "2")])
def test_a_node_gets_the_capacity_that_it_needs_and_lacks(api, name, manage, create, capacity, cpu):
    create(status={"capacity": capacity})
    manage()
    allocatable = api.wait_ready(name)["status"]["allocatable"]
    assert (allocatable["cpu"], allocatable["pods"]) == (cpu, "1k")
    assert ("memory" in allocatable) == (capacity is None)


def test_a_node_that_stops_matching_is_left_alone_until_it_matches_again(
    api, name, space, manage, create, logs
):
    create()
    cloud = Cloud()
    manage(cloud.provider, full_resync_period="200ms")
    space.run()
    before = status_of(space.wait_ready())
    space.run("doomed")
    space.wait_ready("doomed")

    relabel(api, name, "other")
    until(lambda: logs.named("node.let_go"), "the agent to let go")
    until(lambda: "vknode/instance" not in api.lease(name)["metadata"]["annotations"], "release")
    lease = api.lease(name)
    api.set_condition(space.path("pods", "p"), "Ready", "False")
    space.delete("doomed")
    space.run("new")
    time.sleep(1.5)
    assert api.lease(name) == lease
    assert [condition(pod).get("status") for pod in space.pods()] == ["True", None, "False"]
    assert len(cloud.instances) == 2

    relabel(api, name, name)
    assert status_of(space.wait_ready()) == before
    space.wait_ready("new")
    space.wait_gone("doomed")
    assert len(cloud.instances) == 2


def test_the_containers_of_a_node_that_was_let_go_are_not_restarted(
    api, name, space, manage, create, logs
):
    starts = []

    class Counting(MockProvider):
        async def start(self, run, pod):
            starts.append(self.context.node_names)
            return await super().start(run, pod)

    create()
    manage(Counting)
    space.run(metadata={"annotations": {"mock.vknode/run-for": "2s"}})
    space.wait_ready()
    relabel(api, name, "other")
    time.sleep(2.5)
    assert starts == [(name,)]
    relabel(api, name, name)
    space.wait(lambda pod: status_of(pod)["restartCount"] == 1, "the restart")


def test_a_node_is_not_taken_from_a_kubelet_and_is_given_back_to_one(
    api, name, space, manage, create, logs
):
    def renew():
        now = micro_timestamp(datetime.now(UTC))
        return api.patch(
            f"{LEASES}/{name}", {"spec": {"renewTime": now, "leaseDurationSeconds": 2}}
        )

    def renew_for(seconds):
        for _ in range(seconds * 5):
            lease = renew()
            time.sleep(0.2)
        return lease

    create()
    api.create(LEASES, {"metadata": {"name": name}})
    renew()
    space.run()
    manage()
    assert renew_for(3) == api.lease(name)
    assert (condition(api.node(name)), status_of(space.pod())) == ({}, {})

    api.wait_ready(name)
    space.wait_ready()
    until(lambda: renew() and len(logs.named("node.left_alone")) == 2, "the agent to leave")
    space.run("later")
    renew_for(1)
    assert status_of(space.pod("later")) == {}


def test_a_problem_of_one_node_makes_only_that_one_not_ready(api, name, control_plane, start_agent):
    class Racks(MockProvider):
        async def describe_node(self, name):
            annotations = (self.context.node(name) or {}).get("metadata", {}).get("annotations", {})
            return NodeDescription(problem=annotations.get("trouble", ""))

    start_agent(Racks, kubeconfig=control_plane.kubeconfig, nodes=2, delete_node_on_exit=True)
    api.wait_ready(f"{name}-1")
    api.patch(f"/api/v1/nodes/{name}-1", {"metadata": {"annotations": {"trouble": "no power"}}})
    assert condition(api.wait_ready(f"{name}-1", "False"))["message"] == "no power"
    api.wait_ready(f"{name}-0")
    api.patch(f"/api/v1/nodes/{name}-1", {"metadata": {"annotations": {"trouble": None}}})
    api.wait_ready(f"{name}-1")


def renewer(store, instance="a", silent=None):
    claim = Claim(instance, lambda: None, Throttled(), silent)
    timing = LeaseTiming(40, 10)
    return LeaseRenewer(store, "n", Broadcast("uid"), timing, lambda: None, handover=claim), claim


def renew_as_kubelet(store):
    """It keeps the annotations that it finds."""
    store._store(store.lease | {"spec": store.lease["spec"] | {"renewTime": str(store._version)}})


async def test_our_own_signature_does_not_hide_a_kubelets_renewal(virtual_clock):
    store = LeaseStore()
    await renewer(store)[0].sync()
    lease, claim = renewer(store)
    await lease.sync()
    assert claim.done.is_set()

    renew_as_kubelet(store)
    theirs = store.lease
    for agent in (lease, renewer(store)[0]):
        with pytest.raises(FatalError, match="kubelet"):
            await agent.sync()
    assert store.lease is theirs


async def test_a_successor_renews_at_once_and_waits_for_the_pods(virtual_clock):
    store = LeaseStore()
    await renewer(store)[0].sync()
    lease, claim = renewer(store, "b")
    await lease.sync()
    assert (claim.done.is_set(), claim.deadline) == (False, 40)


async def test_silence_must_last_a_whole_lease_with_the_server_in_reach(virtual_clock):
    async def kubelet_and_outage():
        for _ in range(5):
            await anyio.sleep(10)
            renew_as_kubelet(store)
        await anyio.sleep_until(110)
        store.error = ApiError(0, "down")
        await anyio.sleep_until(199)
        store.error = None

    store = LeaseStore()
    await renewer(store)[0].sync()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kubelet_and_outage)
        silent = await wait_for_silence(store, "n")
    assert anyio.current_time() == 240
    lease, claim = renewer(store, "b", silent)
    await lease.sync()
    assert claim.done.is_set()


@pytest.mark.parametrize(("reason", "wait"), [("KubeletNotReady", 15), ("ProviderReady", 0)])
async def test_a_kubelet_that_has_just_registered_gets_time_for_its_lease(reason, wait):
    await wait_for_first_lease({"status": {"conditions": [{"type": "Ready", "reason": reason}]}})
    assert anyio.current_time() == wait


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"manage_nodes": "a b"}, "--manage-nodes 'a b': 'a b' is not a requirement"),
        ({"manage_nodes": " "}, "would match every Node"),
        ({"manage_nodes_annotation": "fake"}, "must be KEY=VALUE"),
        ({"manage_nodes": "a", "nodes": 2}, "--nodes: cannot go with --manage-nodes"),
        ({"manage_nodes": "a", "delete_node_on_exit": True}, "whose Nodes others create"),
        ({"manage_nodes": "a", "enable_node_lease": False}, "needs --enable-node-lease"),
        ({"node_groups": [{"name": "a"}], "nodes": 2}, "--nodes: cannot go with node-groups"),
        ({"node_groups": [{"name": "a"}, {"name": "a"}]}, "'a' is given twice"),
        ({"node_groups": [{"name": "a", "count": 0}]}, "between 1 and"),
        ({"node_groups": [{"name": "a", "label": {}}]}, "node-groups.0.label: there is no such"),
        ({"node_groups": [{"name": "a", "taints": [{"key": "k"}]}]}, "node-groups.0.taints"),
    ],
)
def test_settings_that_cannot_work_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        Settings(**settings)


def test_a_single_node_provider_manages_no_others(manage):
    error = manage(type("Pool", (MockProvider,), {"single_node": True})).failure()
    assert "--manage-nodes: provider pool is a single node" in str(error)
