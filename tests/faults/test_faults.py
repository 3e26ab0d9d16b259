"""Every fault once, in random order and three at a time. A test's id is its seed."""

from contextlib import ExitStack
from random import Random

import pytest

from tests.faults.seeds import SEEDS
from tests.faults.world import World
from tests.support.gateway import Gateway
from tests.support.waiting import until
from vknode.testing import ControlPlane


@pytest.mark.parametrize("seed", SEEDS, ids="seed-{}".format)
def test_the_nodes_and_their_pods_converge_after_any_faults(seed, tmp_path):
    random = Random(seed)
    with ControlPlane() as plane, Gateway(plane.kubeconfig, Random(seed)) as gateway:
        world = World(plane, gateway, tmp_path, random)
        world.start_agent()
        try:
            world.settle()
            at_rest, faults = world.tasks(), world.faults()
            order = random.sample(sorted(faults), len(faults))
            for at in range(0, len(order), 3):
                print(f"SEEDS={seed}: {order[at : at + 3]}")
                with ExitStack() as stack:
                    for name in order[at : at + 3]:
                        world.churn(10)
                        stack.enter_context(faults[name]())
                    world.churn(20)
                world.settle()
                world.wake_the_paused()
            world.space.clear()
            world.settle()
            until(lambda: world.tasks() <= at_rest, "the agent's tasks to be as few as before")
        finally:
            for agent in world.agents:
                agent.kill()
            print(world.agents[-1].output[-5000:])
