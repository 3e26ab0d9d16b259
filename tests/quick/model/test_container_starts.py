"""What the start of a container costs, and how fresh its pod is, in virtual time."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from tests.support.api import condition
from tests.support.model.world import SingleContainers, agent, phases
from tests.support.space import container, waiting
from vknode import Ended, MockProvider
from vknode.kube.errors import ApiError
from vknode.pods.resolve.inputs import Inputs

pytestmark = pytest.mark.usefixtures("virtual_clock")

FROM_CONFIG_MAP = container(envFrom=[{"configMapRef": {"name": "settings"}}])


class Mock(MockProvider):
    def __init__(self, context):
        super().__init__(replace(context, config=self.Config()))


class Pulling(SingleContainers):
    async def pull(self, run, pod):
        await self.back_end.faults.at("pull")


@pytest.fixture
def builds(monkeypatch):
    """This lists each `Pod` that is built from a manifest."""
    built = []
    build = Inputs.build

    def counted(self, addresses=()):
        built.append(build(self, addresses))
        return built[-1]

    monkeypatch.setattr(Inputs, "build", counted)
    return built


def variables(back_end):
    return back_end.only().pod.containers[0].env


async def test_a_mock_pod_is_resolved_once_and_starts_three_tasks(store, builds):
    tasks = []

    def count_task(loop, coroutine, **options):
        tasks.append(coroutine)
        return asyncio.Task(coroutine, loop=loop, **options)

    async with agent(store, Mock):
        store.create("first")  # which has the runner look for what an earlier agent has left
        await anyio.sleep(10)
        builds.clear()
        asyncio.get_running_loop().set_task_factory(count_task)
        store.create("a")
        await anyio.sleep(10)
        asyncio.get_running_loop().set_task_factory(None)
    assert condition(store.pods["a"])["status"] == "True"
    assert (len(builds), len(tasks)) == (1, 3)


async def test_a_restart_resolves_its_pod_once(store, back_end, builds):
    async with agent(store, back_end.provider(Pulling)):
        store.create("a", "Always")
        await anyio.sleep(10)
        builds.clear()
        back_end.only().state = Ended(exit_code=1)
        await anyio.sleep(10)
    assert (len(back_end.created), len(builds)) == (2, 1)


async def test_variables_are_read_again_after_a_long_pull(store, back_end):
    store.leases["settings"] = {"data": {"A": "old"}}  # the store finds any object by its name
    back_end.faults["pull"] = [20]
    async with agent(store, back_end.provider(Pulling)):
        store.create("a", containers=[FROM_CONFIG_MAP])
        await anyio.sleep(10)
        store.leases["settings"] = {"data": {"A": "new"}}
        await anyio.sleep(20)
    assert variables(back_end) == {"A": "new"}


async def test_variables_are_fresh_after_a_long_wait_for_a_volume(store, back_end):
    store.leases["settings"] = {"data": {"A": "old"}}
    main = FROM_CONFIG_MAP | {"volumeMounts": [{"name": "v", "mountPath": "/v"}]}
    volume = {"name": "v", "configMap": {"name": "late", "defaultMode": 0o644}}
    async with agent(store, back_end.provider(Pulling, volume_kinds=["configMap"])):
        store.create("a", containers=[main], volumes=[volume])
        await anyio.sleep(10)
        store.leases["settings"] = {"data": {"A": "new"}}
        store.leases["late"] = {"data": {}}
        await anyio.sleep(20)
    assert variables(back_end) == {"A": "new"}


async def test_a_variable_gets_the_address_of_the_sandbox(store, back_end):
    address = {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    async with agent(store, back_end.provider(Pulling)):
        store.create("a", containers=[container(env=[address])])
        await anyio.sleep(10)
    assert variables(back_end) == {"IP": "192.0.2.1"}


async def test_a_failed_pull_is_shown_before_a_missing_variable(store, back_end):
    back_end.faults["pull"] = [OSError("no such image")]
    async with agent(store, back_end.provider(Pulling)):
        store.create("a", containers=[FROM_CONFIG_MAP])
        await anyio.sleep(2)
        assert waiting(store.pods["a"])["reason"] == "ErrImagePull"
        await anyio.sleep(20)
        assert waiting(store.pods["a"])["reason"] == "CreateContainerConfigError"
    assert back_end.created == []


async def test_a_pull_that_never_returns_is_a_failed_pull(store, back_end):
    back_end.faults["pull"] = [10_000]
    async with agent(store, back_end.provider(Pulling)):
        store.create("a")
        await anyio.sleep(3602)
        assert waiting(store.pods["a"])["reason"] == "ErrImagePull"
        await anyio.sleep(20)
    assert phases(store) == ["Running"]


async def test_a_pod_that_is_deleted_just_as_its_pull_returns_creates_nothing(store, back_end):
    class Overtaken(SingleContainers):
        async def pull(self, run, pod):
            await anyio.sleep(5)
            parts.pods.runner.workers[run.pod_key].stop_within(9)

    async with agent(store, back_end.provider(Overtaken)) as parts:
        store.create("a")
        await anyio.sleep(20)
    assert (phases(store), back_end.created) == (["Failed"], [])


async def test_a_graceful_stop_goes_on_when_a_runtimes_lifespan_is_entered_again(store, back_end):
    class Fragile(SingleContainers):
        @asynccontextmanager
        async def lifespan(self):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(break_once)
                yield
                tasks.cancel_scope.cancel()

    async def break_once():
        if anyio.current_time() < 20:
            await anyio.sleep_until(20)
            raise RuntimeError("the connection broke")

    back_end.stop_takes = 15
    sidecar = container("side", restartPolicy="Always")
    async with agent(store, back_end.provider(Fragile)):
        store.create("a", initContainers=[sidecar])
        await anyio.sleep(10)
        store.ask_to_delete("a", 300)
        await anyio.sleep(50)
    assert store.pods == {}


def failing_reads(store):
    """Return a list. While it has anything in it, the ConfigMap `settings` cannot be read."""
    broken = []
    find = store.leases.find

    async def flaky(path):
        if broken and path.endswith("settings"):
            raise ApiError(429, "too many requests")
        return await find(path)

    store.leases.find = flaky
    return broken


async def test_a_restart_does_not_use_stale_variables(store, back_end):
    broken = failing_reads(store)
    store.leases["settings"] = {"data": {"A": "old"}}
    main = container(envFrom=[{"configMapRef": {"name": "settings"}}])
    async with agent(store, back_end.provider(Pulling)):
        store.create("a", "Always", containers=[main])
        await anyio.sleep(10)
        store.leases["settings"] = {"data": {"A": "new"}}
        broken.append(1)
        back_end.only().state = Ended(exit_code=1)
        await anyio.sleep(10)
        broken.clear()
        await anyio.sleep(30)
    assert [i.pod.containers[0].env["A"] for i in back_end.instances.values()] == ["old", "new"]


async def test_an_optional_source_that_cannot_be_read_holds_the_start(store, back_end):
    broken = failing_reads(store)
    broken.append(1)
    store.leases["settings"] = {"data": {"A": "1"}}
    main = container(envFrom=[{"configMapRef": {"name": "settings", "optional": True}}])
    async with agent(store, back_end.provider(SingleContainers)):
        store.create("a", containers=[main])
        await anyio.sleep(5)
        broken.clear()
        await anyio.sleep(30)
    assert back_end.only().pod.containers[0].env == {"A": "1"}


async def test_a_start_that_overruns_frees_its_slot(store, back_end):
    class Stuck(SingleContainers):
        max_concurrent_starts = 1

        async def start(self, run, pod):
            if pod.name == "a":
                with anyio.CancelScope(shield=True):  # as anyio.to_thread.run_sync does
                    await anyio.sleep(200)
            return await super().start(run, pod)

    async with agent(store, back_end.provider(Stuck)):
        store.create("a")
        await anyio.sleep(5)
        store.create("b")
        await anyio.sleep(100)
        created = list(back_end.created)
        await anyio.sleep(150)
    assert created == ["b"]


async def test_an_image_change_keeps_the_place_in_line(store, back_end):
    class Plain(SingleContainers):
        max_concurrent_starts = 1

        async def open_sandbox(self, run):
            return ["192.0.2.1"]

    back_end.faults["start"] = [15]
    async with agent(store, back_end.provider(Plain)):
        store.create("a")
        await anyio.sleep(2)
        store.create("b")
        await anyio.sleep(5)
        pod = store.pods["b"]
        store.put(pod | {"spec": pod["spec"] | {"containers": [container() | {"image": "other"}]}})
        await anyio.sleep(300)
    assert phases(store) == ["Running", "Running"]


async def test_an_ephemeral_container_of_a_pending_pod_starts_with_no_error(store, back_end):
    async with agent(store, back_end.provider(SingleContainers)):
        store.create("a", ephemeralContainers=[container("debug")])
        await anyio.sleep(30)
    assert [event for event in store.events if event[2]] == []
    assert not any("RunContainerError" in line for line in store.history)
