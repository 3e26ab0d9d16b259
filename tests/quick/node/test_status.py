"""The Node object on a real API server."""

import re
import threading
import time
from contextlib import asynccontextmanager

import anyio
import pytest

import vknode
from tests.support.api import LEASES, audit, condition, writes_of
from tests.support.waiting import until

TAINT = {"key": "virtual-kubelet.io/provider", "value": "mock", "effect": "NoSchedule"}


@pytest.fixture
def steered():
    """A provider whose answers the test sets."""

    class Steered(vknode.MockProvider):
        description = vknode.NodeDescription()
        failures = 0
        pings = 0
        instance = None

        async def ping(self):
            Steered.pings += 1
            if Steered.failures:
                Steered.failures -= 1
                raise RuntimeError("the rack is on fire")

        async def describe_node(self, name):
            Steered.instance = self
            return Steered.description

    return Steered


@pytest.fixture
def path(name):
    return f"/api/v1/nodes/{name}"


def test_a_new_node_has_what_the_flags_say(api, name, start_agent):
    start_agent(
        node_labels="tier=gpu",
        node_annotations={"note": "a, b"},
        node_ip="127.0.0.1,::1",
        capacity="cpu=8,nvidia.com/gpu=2",
        provider_id="x://1",
        os="windows",
    )
    node = api.wait_ready(name)
    labels = node["metadata"]["labels"]  # to which the node controller soon adds beta ones
    assert {key: value for key, value in labels.items() if not key.startswith("beta.")} == {
        "tier": "gpu",
        "type": "virtual-kubelet",
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": "windows",
        "kubernetes.io/arch": "amd64",
        "node.kubernetes.io/exclude-from-external-load-balancers": "true",
    }
    annotations, status = node["metadata"]["annotations"], node["status"]
    assert (annotations["note"], annotations["vknode/provider"]) == ("a, b", "mock")
    assert node["spec"]["providerID"] == "x://1"
    assert [address["address"] for address in status["addresses"]] == ["127.0.0.1", "::1"]
    capacity = {"cpu": "8", "memory": "256Gi", "pods": "1k", "nvidia.com/gpu": "2"}
    assert status["capacity"] == status["allocatable"] == capacity | {"ephemeral-storage": "1Ti"}


def test_an_extended_resource_that_another_adds_is_allocatable(api, name, path, start_agent):
    start_agent()
    api.wait_ready(name)
    for amount in ("4", "2", None):
        api.patch(f"{path}/status", {"status": {"capacity": {"example.com/seat": amount}}})
        until(
            lambda n=amount: api.node(name)["status"]["allocatable"].get("example.com/seat") == n,
            f"{amount} seats",
            timeout=10,
        )


def test_a_restart_can_add_an_address(api, name, start_agent):
    first = start_agent()
    api.wait_ready(name)
    first.stop()
    start_agent(node_ip="127.0.0.2,::1")
    until(lambda: len(api.node(name)["status"]["addresses"]) == 2, "the second address")
    assert [address["address"] for address in api.node(name)["status"]["addresses"]] == [
        "127.0.0.2",
        "::1",
    ]


def test_kubelet_version_is_semver_with_the_servers_minor(api, name, start_agent):
    start_agent()
    version = api.wait_ready(name)["status"]["nodeInfo"]["kubeletVersion"]
    assert re.fullmatch(rf"v1\.{api.get('/version')['minor']}\.\d+\+[a-z]+", version)


def test_a_deleted_node_returns_and_owns_its_lease_again(api, name, path, start_agent):
    start_agent()
    old = api.wait_ready(name)["metadata"]["uid"]
    until(lambda: api.lease(name), "the lease")
    api.delete(f"{LEASES}/{name}")
    api.delete(path)
    new = api.wait_ready(name, timeout=2)["metadata"]["uid"]
    assert new != old

    def owner():
        return (lease := api.lease(name)) and lease["metadata"]["ownerReferences"][0]["uid"]

    until(lambda: owner() == new, "the lease to be owned by the new Node")


def test_unknown_set_from_outside_is_repaired(api, name, path, start_agent):
    start_agent()
    api.wait_ready(name)
    api.set_condition(path, "MemoryPressure", "Unknown")
    api.set_condition(path, "Ready", "Unknown")
    assert condition(api.wait_ready(name, timeout=2), "MemoryPressure")["status"] == "False"


def test_one_failed_ping_changes_nothing_and_many_give_the_cause(api, name, start_agent, steered):
    start_agent(steered, ping_interval="50ms")
    before = condition(api.wait_ready(name))
    steered.failures, pings = 1, steered.pings
    until(lambda: steered.pings > pings + 20, "more pings")
    assert condition(api.node(name)) == before

    steered.failures = 10_000
    assert "the rack is on fire" in condition(api.wait_ready(name, "False"))["message"]
    until(lambda: "NodeNotReady" in {event["reason"] for event in api.events(name)}, "an Event")
    steered.failures = 0
    api.wait_ready(name)


def test_before_a_first_success_a_new_node_is_not_ready_and_an_old_one_stays_ready(
    api, name, start_agent, steered
):
    settings = {"ping_interval": "50ms", "ping_failure_threshold": 10_000, "lease_duration": "1s"}
    steered.failures = 10_000
    agent = start_agent(steered, **settings)
    assert condition(until(lambda: api.node(name), "the Node"))["status"] == "False"
    steered.failures = 0
    api.wait_ready(name)
    agent.stop()

    steered.failures = 10_000
    start_agent(steered, **settings)
    api.renewals(name, 4)
    assert condition(api.node(name))["status"] == "True"


def test_what_we_no_longer_want_goes_and_what_others_wrote_stays(
    api, name, path, start_agent, steered
):
    steered.description = vknode.NodeDescription(
        capacity={"example.com/ours": "1"},
        conditions=[vknode.NodeCondition(type="Ours", status=True)],
    )
    agent = start_agent(steered, node_labels="ours=1", node_annotations="ours=1")
    assert condition(api.wait_ready(name), "Ours")["status"] == "True"
    api.patch(path, {"metadata": {"labels": {"theirs": "1"}, "annotations": {"theirs": "1"}}})
    api.patch(f"{path}/status", {"status": {"capacity": {"example.com/theirs": "1"}}})
    api.set_condition(path, "Theirs", "True")
    agent.stop()

    steered.description = vknode.NodeDescription()
    start_agent(steered)
    until(lambda: "ours" not in api.node(name)["metadata"]["labels"], "our label to go")
    node = api.node(name)
    for keys in (node["metadata"]["labels"], node["metadata"]["annotations"]):
        assert {"ours", "theirs"} & set(keys) == {"theirs"}
    assert set(node["status"]["capacity"]) == {"pods", "example.com/theirs"}
    assert (condition(node, "Ours"), condition(node, "Theirs")["status"]) == ({}, "True")


def test_a_change_pushed_from_a_thread_reaches_the_node(api, name, start_agent, steered):
    start_agent(steered)
    api.wait_ready(name)
    pressure = vknode.NodeCondition(type="DiskPressure", status=True, reason="Full")
    steered.description = vknode.NodeDescription(capacity={"cpu": "3"}, conditions=[pressure])
    threading.Thread(target=steered.instance.context.node_changed, args=[name]).start()
    until(lambda: api.node(name)["status"]["allocatable"].get("cpu") == "3", "the new capacity")
    assert condition(api.node(name), "DiskPressure")["reason"] == "Full"


def test_the_taint_is_there_from_creation_and_an_admins_edits_stay(
    control_plane, api, name, path, start_agent
):
    version = api.get("/api/v1/nodes")["metadata"]["resourceVersion"]
    agent = start_agent()
    api.wait_ready(name)
    watch = f"watch=1&resourceVersion={version}&timeoutSeconds=1&fieldSelector=metadata.name={name}"
    created = control_plane.kubectl("get", "--raw", f"/api/v1/nodes?{watch}").splitlines()[0]
    assert '"type":"ADDED"' in created
    assert '{"key":"virtual-kubelet.io/provider","value":"mock","effect":"NoSchedule"}' in created

    control_plane.kubectl("cordon", name)
    control_plane.kubectl("taint", "node", name, "virtual-kubelet.io/provider-")
    agent.stop()
    start_agent(node_labels="restarted=yes")
    until(lambda: "restarted" in api.node(name)["metadata"]["labels"], "the restart")
    spec = api.node(name)["spec"]
    assert spec["unschedulable"]
    assert TAINT not in spec.get("taints", [])


def test_network_unavailable_is_cleared_at_a_bounded_rate(
    control_plane, api, name, path, start_agent
):
    start_agent()
    api.wait_ready(name)
    started = time.monotonic()
    for _ in range(60):
        api.set_condition(path, "NetworkUnavailable", "True")
        time.sleep(0.03)
    until(lambda: condition(api.node(name), "NetworkUnavailable")["status"] == "False", "repair")
    writes = [
        request
        for request in audit(control_plane, f"system:node:{name}")
        if request["verb"] == "patch"
    ]
    assert 2 <= len(writes) <= 2 * (time.monotonic() - started) + 2


@pytest.mark.parametrize("annotations", [{}, {"vknode/provider": "slurm"}])
def test_a_foreign_node_is_refused_before_any_write_unless_adopted(
    control_plane, api, name, start_agent, annotations
):
    api.create("/api/v1/nodes", {"metadata": {"name": name, "annotations": annotations}})
    api.create(LEASES, {"metadata": {"name": name}, "spec": {"holderIdentity": name}})
    error = start_agent(delete_node_on_exit=True).failure()
    assert type(error) is vknode.FatalError
    assert "--adopt-node" in str(error)
    assert writes_of(control_plane, f"system:node:{name}") == []

    start_agent(adopt_node=True)
    assert api.wait_ready(name)["metadata"]["annotations"]["vknode/provider"] == "mock"


def test_a_stripped_annotation_is_put_back(api, name, path, start_agent):
    start_agent()
    api.wait_ready(name)
    api.patch(path, {"metadata": {"annotations": {"vknode/provider": None}}})
    until(lambda: "vknode/provider" in api.node(name)["metadata"]["annotations"], "the annotation")


def test_the_later_of_two_live_agents_leaves_and_deletes_nothing(
    control_plane, api, name, start_agent
):
    first = start_agent(lease_duration="2s")
    uid = api.wait_ready(name)["metadata"]["uid"]
    api.renewals(name, 1)
    second = start_agent(
        lease_duration="2s", kubeconfig=control_plane.kubeconfig, delete_node_on_exit=True
    )
    assert "another agent" in str(second.failure())
    api.renewals(name, 2)
    assert first.running
    assert api.node(name)["metadata"]["uid"] == uid


def test_a_plain_restart_does_not_wait_for_the_old_lease(api, name, start_agent):
    first = start_agent(lease_duration="60s")
    before = until(lambda: api.lease(name), "the lease")["spec"]["renewTime"]
    first.stop()
    start_agent(lease_duration="60s")
    until(lambda: api.lease(name)["spec"]["renewTime"] != before, "a renewal", timeout=10)


@pytest.mark.parametrize("delete", [False, True])
def test_the_node_outlives_the_agent_unless_asked(control_plane, api, name, start_agent, delete):
    agent = start_agent(kubeconfig=control_plane.kubeconfig, delete_node_on_exit=delete)
    api.wait_ready(name)
    agent.stop()
    assert (api.node(name) is None) == delete


def test_a_failing_lifespan_shows_on_the_node_and_is_entered_again(api, name, start_agent):
    class Flaky(vknode.MockProvider):
        broken, closed = True, False

        @asynccontextmanager
        async def lifespan(self):
            if Flaky.broken:
                raise RuntimeError("no licence")
            yield
            await anyio.sleep(0.01)
            Flaky.closed = True

    agent = start_agent(Flaky, ping_interval="100ms")
    until(lambda: "no licence" in condition(api.node(name)).get("message", ""), "the cause")
    until(lambda: api.lease(name), "the lease")
    Flaky.broken = False
    assert api.wait_ready(name)["status"]["capacity"]["cpu"] == "64"
    agent.stop()
    assert Flaky.closed


def test_a_lifespan_that_cancels_itself_is_entered_again(api, name, start_agent):
    scopes = []

    class Cancelling(vknode.MockProvider):
        @asynccontextmanager
        async def lifespan(self):
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                if len(scopes) == 1:
                    scope.deadline = anyio.current_time() + 0.1
                yield

    start_agent(Cancelling, ping_interval="100ms")
    until(lambda: len(scopes) == 2, "the second lifespan")
    api.wait_ready(name)


def test_a_description_that_kubernetes_would_refuse_shows_on_the_node(api, name, start_agent):
    class Wrong(vknode.MockProvider):
        async def describe_node(self, name):
            return vknode.NodeDescription(capacity={"memory": "32GB"})

    start_agent(Wrong)
    until(lambda: "'32GB' is not a quantity" in condition(api.node(name)).get("message", ""), "why")
