"""Writes that are meant for a pod as it was, before the watch says that it has changed."""

from functools import partial
from types import SimpleNamespace

import pytest

from vknode import Ended, Running
from vknode.contract.state import Lost
from vknode.kube.connection import connect
from vknode.kube.errors import Conflict, NotFound
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.kubeconfig import find_target
from vknode.kube.objects import path_of, uid_of
from vknode.pods.checkpoint import Checkpoint, Stage
from vknode.pods.entry import PodEntry
from vknode.pods.state import Active
from vknode.pods.status.events import PodEvents
from vknode.pods.status.publisher import Publisher

pytestmark = pytest.mark.real_time

ANY = SimpleNamespace(runs_ephemeral_containers=False, resizes=False, records_container_events=True)
PROVIDER = SimpleNamespace(capabilities=ANY, capabilities_for=lambda _: ANY)


@pytest.fixture
async def client(control_plane):
    async with connect(partial(find_target, control_plane.kubeconfig, None)) as connection:
        yield connection.requests


def agent_that_saw(client, pod):
    """Return the publisher, and the entry of a started pod, of an agent whose watch has stalled."""
    entry = PodEntry(uid_of(pod), "stem", pod, Active(Checkpoint(Stage.STARTED)), print)

    def changed(_, manifest):
        entry.manifest = manifest

    informer = Informer(client, "/api/v1/pods", {}, changed, key=uid_of)
    informer.wrote(pod)
    events = PodEvents(Recorder(client))
    return Publisher(client, informer, events, "mock", lambda _: [], PROVIDER), entry


async def test_neither_a_status_nor_a_delete_reaches_a_successor(client, space):
    publisher, entry = agent_that_saw(client, space.run())
    space.delete(grace=0)
    new = space.run()
    with pytest.raises((Conflict, NotFound)):
        await publisher.publish(entry, Running())
    with pytest.raises(Conflict):
        await publisher.delete(entry)
    assert space.pod() == new
    assert uid_of(entry.manifest) == entry.uid


@pytest.mark.parametrize("late", [Running(), Ended(exit_code=0)], ids=["running", "succeeded"])
async def test_a_late_status_does_not_change_the_end_that_another_agent_wrote(client, space, late):
    space.run()
    paused, its_entry = agent_that_saw(client, space.pod())
    successor, entry = agent_that_saw(client, space.pod())
    await successor.publish(entry, Lost())
    ended = space.pod()
    assert ended["status"]["phase"] == "Failed"

    with pytest.raises(Conflict):
        await paused.publish(its_entry, late)
    await paused.publish(its_entry, late)
    assert space.pod() == ended


async def test_a_status_does_not_wait_for_an_edit_on_the_watch(client, node_kubeconfig, space):
    """It is written as the node, which may read fewer pods than any other identity."""
    pod = space.run()
    await client.patch(path_of(pod), {"metadata": {"labels": {"edited": "yes"}}})
    async with connect(partial(find_target, node_kubeconfig, None)) as as_node:
        publisher, entry = agent_that_saw(as_node.requests, pod)
        with pytest.raises(Conflict):
            await publisher.publish(entry, Running())
        await publisher.publish(entry, Running())
    assert space.pod()["status"]["phase"] == "Running"


async def test_a_status_is_written_after_a_restore_has_taken_the_pods_version_back(client, space):
    before_the_restore = space.run()
    before_the_restore["metadata"]["resourceVersion"] += "000"
    publisher, entry = agent_that_saw(client, before_the_restore)
    with pytest.raises(Conflict):
        await publisher.publish(entry, Running())
    await publisher.publish(entry, Running())
    assert space.pod()["status"]["phase"] == "Running"
