"""This sets up the fake back end as a cloud API that runs whole pods, under a real agent.

Creates can be slow, rate-limited or fail in any way; instances can be pre-empted or vanish.
"""

import anyio

from tests.support.back_end import TERMINATED, BackEnd, Calls, Faults
from vknode import Ended, Provider, Running


class Cloud(BackEnd):
    """Give its `provider` to an agent. That class has the `declarations` as attributes."""

    def __init__(self, **declarations):
        # A short call cannot be cancelled, as a request in a thread could not be.
        super().__init__(Faults(uninterruptible_below=10))
        self.first_state = Running(addresses=["198.51.100.7"])
        self.context = None
        self.provider = type("Cloud", (_CloudProvider,), {"back_end": self, **declarations})

    def set_all(self, state):
        """Give every run that state, and tell the agent."""
        for key, instance in list(self.instances.items()):
            instance.state = state
            self.context.changed(key)

    def end_after_stop(self, run, grace):
        """A cloud keeps to the grace by itself, and has one exit code for every stop."""
        return anyio.current_time() + min(grace, self.stop_takes), Ended(exit_code=TERMINATED)


class _CloudProvider(Calls, Provider):
    volume_kinds = ("configMap", "secret", "downwardAPI", "projected", "emptyDir")
    poll_interval = 0.2
    settling_time = 0.3

    def __init__(self, context):
        super().__init__(context)
        self.back_end.context = context

    async def ping(self):
        await self._step("ping")

    async def update(self, run, pod):
        await self._step("update", run)
        self.back_end.instances[run.key].pod = pod
