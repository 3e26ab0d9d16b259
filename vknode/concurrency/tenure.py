"""How long ago an agent last made sure that a node is still its own.

An agent that was paused or cut off may have been replaced meanwhile. It cannot know that until it
has renewed the node's lease. So the task that renews the lease writes here, and the work on the
node's pods reads. `node/` explains how one agent replaces another.
"""

import math

from vknode.concurrency.broadcast import Changes, Notifier
from vknode.system import clock


class Tenure:
    """A tenure remembers when one node's lease was last renewed, and when that was last tried.

    A renewal counts from the moment it was begun, since its answer may have come much later.
    """

    def __init__(self, limit: float = math.inf) -> None:
        """Begin a tenure in which a renewal counts as recent for `limit` seconds."""
        self._limit = limit
        self._renewed_at = clock.read()
        self._tried_at = self._renewed_at
        self._tries = Notifier()
        self.is_suspended = False
        """This is True while the node is a simulated machine that is lost."""

    def renewed(self, begun: clock.Now) -> None:
        """Take note of a renewal that has succeeded."""
        self._renewed_at = begun
        self.tried(begun)

    def tried(self, begun: clock.Now) -> None:
        """Take note of a renewal that has come to an end, whether or not it succeeded."""
        self._tried_at = max(self._tried_at, begun)
        self._tries.notify()

    def set_suspended(self, is_suspended: bool) -> None:
        self.is_suspended = is_suspended
        self._tries.notify()

    async def wait_until_resumed(self) -> None:
        changes = Changes(self._tries)
        while self.is_suspended:
            await changes.wait()

    @property
    def is_overdue(self) -> bool:
        """Say whether no recent renewal has succeeded, so that another agent may have the node."""
        return self.is_suspended or clock.read().since(self._renewed_at) >= self._limit

    async def wait_until_tried(self) -> None:
        """Return once a recent renewal has succeeded or failed.

        This holds up an agent that has just woken, but not one whose API server is away.
        """
        tries = Changes(self._tries)
        while clock.read().since(self._tried_at) >= self._limit:
            await tries.wait()
