"""Writes that are meant for a pod whose name another has taken, before the watch says so."""

from functools import partial
from types import SimpleNamespace

import pytest

from vknode import Running
from vknode.kube.connection import connect
from vknode.kube.errors import Conflict, NotFound
from vknode.kube.events import Recorder
from vknode.kube.informer import Informer
from vknode.kube.kubeconfig import find_target
from vknode.pods.checkpoint import Checkpoint, Stage
from vknode.pods.entry import PodEntry
from vknode.pods.state import Active
from vknode.pods.status.events import PodEvents
from vknode.pods.status.publisher import Publisher

ANY = SimpleNamespace(runs_ephemeral_containers=False, resizes=False)
PROVIDER = SimpleNamespace(capabilities_for=lambda _: ANY)


@pytest.mark.real_time
async def test_neither_a_status_nor_a_delete_reaches_a_successor(control_plane, space):
    old = space.run()
    space.delete(grace=0)
    new = space.run()
    pod = PodEntry(old["metadata"]["uid"], "stem", old, Active(Checkpoint(Stage.STARTED)), print)
    async with connect(partial(find_target, control_plane.kubeconfig, None)) as connection:
        client = connection.requests
        informer = Informer(client, "/api/v1/pods", {}, lambda *_: None)
        publisher = Publisher(
            client, informer, PodEvents(Recorder(client)), "mock", lambda _: [], PROVIDER
        )
        with pytest.raises(NotFound):
            await publisher.publish(pod, Running())
        with pytest.raises(Conflict):
            await publisher.delete(pod)
    assert space.pod() == new
