"""The lease's decisions, against scripted answers and in virtual time."""

import copy
from datetime import UTC, datetime
from itertools import pairwise

import anyio
import pytest

from vknode import Broadcast, FatalError
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.node.lease.renewer import LeaseRenewer, LeaseTiming, next_lease

NOW = datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)
SPEC = {
    "holderIdentity": "a",
    "leaseDurationSeconds": 40,
    "renewTime": "2030-01-02T03:04:05.000000Z",
}
OWNER = {"apiVersion": "v1", "kind": "Node", "name": "a", "uid": "uid-1"}
TIMEOUT = ApiError(0, "no answer")


def stored(version, **metadata):
    return {
        "metadata": {"name": "a", "resourceVersion": str(version), **metadata},
        "spec": SPEC | {"renewTime": "2020-01-01T00:00:00.000000Z"},
    }


class Script:
    """Answers requests from a list; the last answer repeats."""

    def __init__(self, *answers):
        self.answers, self.verbs, self.times, self.hooks = list(answers), [], [], 0

    def _answer(self, verb):
        self.verbs.append(verb)
        self.times.append(anyio.current_time())
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def find(self, path):
        return self._answer("GET")

    async def replace(self, path, body):
        return self._answer("PUT")

    async def create(self, path, body):
        return self._answer("POST")

    def hook(self):
        self.hooks += 1


def renewer(client, cached=None, uid="uid-1", interval=10):
    uid = uid if isinstance(uid, Broadcast) else Broadcast(uid)
    made = LeaseRenewer(client, "a", uid, LeaseTiming(40, interval), client.hook)
    made.cached = cached
    return made


def test_build_without_base_or_node_has_no_owner():
    assert next_lease(None, "a", None, 40, NOW) == {"metadata": {"name": "a"}, "spec": SPEC}


def test_build_without_base_is_owned_by_the_node():
    lease = next_lease(None, "a", "uid-1", 40, NOW)
    assert lease == {"metadata": {"name": "a", "ownerReferences": [OWNER]}, "spec": SPEC}


def test_build_adds_the_owner_to_a_base_without_one():
    lease = next_lease(stored(1), "a", "uid-1", 40, NOW)
    assert lease == stored(1, ownerReferences=[OWNER]) | {"spec": SPEC}


@pytest.mark.parametrize("uid", ["uid-1", None])
def test_build_keeps_the_owner_and_never_mutates_the_base(uid):
    base = stored(1, ownerReferences=[OWNER])
    before = copy.deepcopy(base)
    assert next_lease(base, "a", uid, 40, NOW) == before | {"spec": SPEC}
    assert base == before


def test_build_replaces_the_owner_of_a_re_created_node():
    lease = next_lease(stored(1, ownerReferences=[OWNER]), "a", "uid-2", 40, NOW)
    assert lease["metadata"]["ownerReferences"] == [OWNER | {"uid": "uid-2"}]


async def test_retry_ends_when_the_update_succeeds():
    script = Script(stored(2))
    assert await renewer(script).update(stored(1)) == stored(2)
    assert script.verbs == ["PUT"]


async def test_retry_fails_after_five_timeouts_and_drops_connections_on_the_way():
    script = Script(TIMEOUT)
    with pytest.raises(ApiError):
        await renewer(script).update(stored(1))
    assert script.verbs == ["PUT"] * 5
    assert script.hooks == 3


async def test_retry_survives_a_timeout_and_a_conflict_without_calling_the_hook():
    script = Script(TIMEOUT, Conflict(409, ""), stored(2), stored(3))
    assert await renewer(script).update(stored(1)) == stored(3)
    assert (script.verbs, script.hooks) == (["PUT", "PUT", "GET", "PUT"], 0)


@pytest.mark.parametrize(
    ("cached", "uid", "answers", "verbs", "result"),
    [
        pytest.param(None, "u", [None, stored(1)], "GET POST", stored(1), id="creates"),
        pytest.param(None, None, [None], "GET", None, id="creates nothing without a node"),
        pytest.param(None, "u", [stored(1), stored(2)], "GET PUT", stored(2), id="reads first"),
        pytest.param(stored(1), "u", [stored(2)], "PUT", stored(2), id="updates without a read"),
        pytest.param(
            stored(1),
            "u",
            [NotFound(404, ""), stored(2), stored(3)],
            "PUT GET PUT",
            stored(3),
            id="recovers from not found",
        ),
        pytest.param(
            stored(1),
            "u",
            [Conflict(409, ""), None, stored(2)],
            "PUT GET POST",
            stored(2),
            id="re-creates a deleted lease",
        ),
    ],
)
async def test_sync(cached, uid, answers, verbs, result):
    script = Script(*answers)
    subject = renewer(script, cached, uid)
    await subject.sync()
    assert (script.verbs, subject.cached) == (verbs.split(), result)


async def test_renewals_are_one_interval_apart_plus_a_little_jitter():
    script = Script(stored(1))
    with anyio.move_on_after(500):
        await renewer(script, stored(1)).run()
    gaps = [later - earlier for earlier, later in pairwise(script.times)]
    assert 10 <= min(gaps) < max(gaps) <= 10.4


async def test_a_new_node_uid_is_acted_on_at_once():
    script, uid = Script(stored(1)), Broadcast("uid-1")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(renewer(script, stored(1), uid).run)
        await anyio.sleep(3)
        uid.set("uid-2")
        await anyio.sleep(1)
        tasks.cancel_scope.cancel()
    assert script.times == [0, 3]


async def test_a_missing_namespace_is_said_once_and_retried_for_ever(logs):
    script = Script(*[None, NotFound(404, 'namespaces "kube-node-lease" not found')] * 100)
    subject = renewer(script)
    with anyio.move_on_after(300):
        await subject.run()
    gaps = [later - earlier for earlier, later in pairwise(script.times[::2])]
    assert gaps[0] <= 0.2
    assert 5 < gaps[-1] <= 7
    assert not subject.healthy.value
    (line,) = logs.named("lease.renew_failed")
    assert "kube-node-lease" in line["error"]


class LeaseStore:
    """One lease behind compare-and-swap."""

    def __init__(self):
        self.lease = stored(1)

    async def find(self, path):
        return self.lease

    async def replace(self, path, body):
        version = self.lease["metadata"]["resourceVersion"]
        if body["metadata"]["resourceVersion"] != version:
            raise Conflict(409, "")
        self.lease = body | {"metadata": body["metadata"] | {"resourceVersion": version + "+"}}
        return self.lease

    def hook(self):
        pass


@pytest.mark.parametrize(("first_interval", "second_interval"), [(10, 10), (1, 20), (20, 1)])
async def test_the_later_of_two_agents_leaves_even_if_its_clock_is_behind(
    first_interval, second_interval
):
    store = LeaseStore()
    second = renewer(store, interval=second_interval)  # made first, so its clock reads earlier
    first = renewer(store, interval=first_interval)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first.run)
        await anyio.sleep(25)
        with pytest.raises(FatalError, match="another agent"), anyio.fail_after(65):
            await second.run()
        await anyio.sleep(100)
        tasks.cancel_scope.cancel()


async def test_one_last_renewal_by_a_departing_agent_is_no_duplicate():
    store = LeaseStore()
    old, new = renewer(store), renewer(store)
    for agent in (old, new, old, new, new):
        await agent.sync()
    assert new.cached == store.lease
