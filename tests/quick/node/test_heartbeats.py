"""The lease on a real API server, at rest and through faults."""

import time
from itertools import pairwise

import anyio
import pytest

import vknode
from tests.support.api import LEASES, audit, condition, seconds
from tests.support.waiting import until

FAST = {"lease_duration": "2s", "ping_interval": "100ms", "ping_timeout": "100ms"}


def assert_keeps_pace(api, name):
    """No renewal is missed. The hangs in these tests last at least five times this limit."""
    assert max(later - earlier for earlier, later in pairwise(api.renewals(name, 6))) < 2


def test_the_lease_is_renewed_within_its_duration_and_has_one_owner(api, name, start_agent):
    start_agent(**FAST)
    assert_keeps_pace(api, name)
    lease, uid = api.lease(name), api.node(name)["metadata"]["uid"]
    assert (lease["spec"]["holderIdentity"], lease["spec"]["leaseDurationSeconds"]) == (name, 2)
    assert lease["metadata"]["ownerReferences"] == [
        {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
    ]


def test_status_heartbeats_are_a_lease_duration_apart_and_ready_stays_true(api, name, start_agent):
    start_agent(lease_duration="1s", status_interval="2s")
    api.wait_ready(name)
    beats = set()

    def three_beats():
        ready = condition(api.node(name))
        assert ready["status"] == "True"
        beats.add(seconds(ready["lastHeartbeatTime"]))
        return len(beats) == 3

    until(three_beats, "three status heartbeats")
    assert min(later - earlier for earlier, later in pairwise(sorted(beats))) >= 1


def test_a_node_identity_is_never_refused_and_at_rest_sends_one_put_per_renewal(
    control_plane, api, name, start_agent
):
    start_agent(**FAST)
    api.wait_ready(name)
    api.renewals(name, 3)
    before = len(audit(control_plane, f"system:node:{name}"))
    api.renewals(name, 5)
    requests = audit(control_plane, f"system:node:{name}")
    assert [request for request in requests if request["responseStatus"]["code"] == 403] == []
    at_rest = [(request["verb"], request["requestURI"]) for request in requests[before:]]
    assert set(at_rest) == {("update", f"{LEASES}/{name}")}
    assert 4 <= len(at_rest) <= 7


def test_lease_renews_while_ping_hangs_and_the_node_says_why(api, name, start_agent):
    class Hanging(vknode.MockProvider):
        async def ping(self):
            await anyio.sleep_forever()

    start_agent(Hanging, **FAST)
    until(lambda: condition(api.node(name)).get("reason") == "ProviderNotReady", "NotReady")
    assert "no answer within 0.1s" in condition(api.node(name))["message"]
    assert_keeps_pace(api, name)


def test_lease_renews_while_status_writes_hang(api, name, start_agent, hold_up, logs):
    start_agent(**FAST, status_interval="500ms")
    api.wait_ready(name)
    with hold_up("nodes/status").accept()[0]:  # a status write is now held up
        heartbeat = condition(api.node(name))["lastHeartbeatTime"]
        assert_keeps_pace(api, name)
        assert condition(api.node(name))["lastHeartbeatTime"] == heartbeat
    assert logs.named("lease.renew_failed") == []


def test_lease_renews_while_pod_writes_fill_every_other_connection(
    api, name, space, start_agent, hold_up
):
    mute = hold_up("pods/status")
    for number in range(40):
        space.run(f"p{number}", {"labels": {"kubernetes.io/hostname": name}})
    start_agent(**FAST, pod_sync_workers=40)
    with mute.accept()[0]:
        api.renewals(name, 6, timeout=8)  # a held write keeps its connection for 10 s


def test_lease_and_watch_resume_after_connections_go_silent(api, name, start_agent, proxy):
    start_agent(kubeconfig=proxy.kubeconfig, lease_duration="8s")
    api.wait_ready(name)
    (last,) = api.renewals(name, 1)
    proxy.silence()
    (resumed,) = api.renewals(name, 1)
    assert resumed - last < 2 + 2 + 1  # an interval, a deadline, and slack for a busy machine
    api.set_condition(f"/api/v1/nodes/{name}", "Ready", "Unknown")
    api.wait_ready(name, timeout=10)  # far sooner than the watch would time out by itself


def test_a_deleted_lease_returns(api, name, start_agent):
    start_agent(**FAST)
    old = until(lambda: api.lease(name), "the lease")
    api.delete(f"{LEASES}/{name}")
    new = until(lambda: api.lease(name), "a new lease")
    assert new["metadata"]["uid"] != old["metadata"]["uid"]


def test_without_permission_for_leases_it_says_so_and_leaves_unknown_alone(
    control_plane, api, name, start_agent, logs
):
    api.grant(name, [{"apiGroups": [""], "resources": ["*"], "verbs": ["*"]}])
    start_agent(kubeconfig=control_plane.kubeconfig_for(name), status_interval="200ms", **FAST)
    api.wait_ready(name)
    line = until(lambda: logs.named("lease.renew_failed"), "the warning")[0]
    assert all(word in line["error"] for word in (name, "leases", "kube-node-lease", "grant"))

    api.set_condition(f"/api/v1/nodes/{name}", "Ready", "Unknown")
    time.sleep(1.5)
    assert condition(api.node(name))["status"] == "Unknown"

    leases = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]}
    api.grant(name, [leases], f"{name}-leases")
    api.wait_ready(name)


def test_with_leases_off_the_status_beats_at_the_ping_interval(api, name, start_agent):
    start_agent(enable_node_lease=False, ping_interval="500ms")
    first = seconds(condition(api.wait_ready(name))["lastHeartbeatTime"])
    until(lambda: seconds(condition(api.node(name))["lastHeartbeatTime"]) >= first + 2, "beats")
    assert api.lease(name) is None


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({"lease_duration": "2m"}, 1),
        ({"enable_node_lease": False, "ping_interval": "21s"}, 1),
        ({"ping_interval": "21s"}, 0),
    ],
)
def test_heartbeats_over_20_seconds_apart_draw_a_warning(
    api, name, start_agent, logs, settings, warnings
):
    start_agent(**settings)
    api.wait_ready(name)
    assert len(logs.named("heartbeat.too_slow")) == warnings
