"""This module creates Nodes, and deletes them again with none left behind.

A request that is cancelled may still create its Node, after we have looked for it. So with
`--delete-node-on-exit`, a creation runs on when its caller is cancelled, and the deletion waits for
those that are under way. `status.py` asks for each creation, and `own.py` for the deletion.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.errors import FatalError
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.objects import Object, annotations_of, name_of, uid_of
from vknode.node.desired import PROVIDER_ANNOTATION
from vknode.telemetry.failures import Throttled

NODES = "/api/v1/nodes"
_NAMES_SHOWN = 100
_FIRST_RETRY_DELAY = 0.2
_LONGEST_RETRY_DELAY = 2


class Registrations:
    """All the Nodes of an agent are created and deleted through one of these."""

    def __init__(self, *, deleted_on_exit: bool) -> None:
        self._deleted_on_exit = deleted_on_exit
        self._under_way: set[asyncio.Task[Object]] = set()

    async def create(self, client: Client, node: Object) -> Object:
        """Create a Node, and return it as the server has stored it. Raises ApiError."""
        if not self._deleted_on_exit:
            return await client.create(NODES, node)
        creation = asyncio.create_task(client.create(NODES, node))
        self._under_way.add(creation)
        creation.add_done_callback(self._under_way.discard)
        return await asyncio.shield(creation)

    async def delete_all(
        self, client: Client, names: Collection[str], provider: str, timeout: float
    ) -> None:
        """Delete the Nodes of these names that `provider` has served.

        Raises FatalError, which names them, if any may be left after `timeout` seconds.
        """
        deletion = _Deletion(client, names, provider)
        with anyio.move_on_after(timeout):
            await asyncio.gather(*self._under_way, return_exceptions=True)
            await deletion.run()
        if deletion.left:
            cause = deletion.cause or f"the API server did not finish within {timeout:g}s"
            raise FatalError(
                f"--delete-node-on-exit: {cause}\n"
                f"these Nodes may be left, for `kubectl delete node`: {_listing(deletion.left)}"
            )


class _Deletion:
    """This deletes a set of Nodes, and can say what is left if it is cancelled on the way."""

    def __init__(self, client: Client, names: Collection[str], provider: str) -> None:
        self._client = client
        self._provider = provider
        self._log = Throttled()
        self._denied = False
        self.left = set(names)
        """These are the names of the Nodes that are not yet known to be gone."""
        self.cause = ""
        """This says why the latest request failed, if one did."""

    async def run(self) -> None:
        """Try until no Node is left, or until the server denies the permission."""
        backoff = Backoff(_FIRST_RETRY_DELAY, _LONGEST_RETRY_DELAY)
        while True:
            try:
                nodes = await self._list()
            except ApiError as error:
                self._failed(error)
            else:
                self.left = {name_of(node) for node in nodes}
                async with anyio.create_task_group() as tasks:
                    for node in nodes:
                        tasks.start_soon(self._delete, node)
            if self._denied or not self.left:
                return
            await anyio.sleep(backoff.delay())

    async def _list(self) -> list[Object]:
        """List the Nodes that are left. The watch has ended, and may have missed the latest."""
        query = {}
        if len(self.left) == 1:  # a node's own identity may list nothing else
            (name,) = self.left
            query["fieldSelector"] = f"metadata.name={name}"
        listed = await self._client.get(NODES, query)
        nodes = listed["items"] or ()
        return [node for node in nodes if self._is_to_be_deleted(node)]

    def _is_to_be_deleted(self, node: Object) -> bool:
        owner = annotations_of(node).get(PROVIDER_ANNOTATION)
        return name_of(node) in self.left and owner == self._provider

    async def _delete(self, node: Object) -> None:
        name = name_of(node)
        try:
            with suppress(NotFound, Conflict):  # a Conflict means that the name is another's now
                await self._client.delete(f"{NODES}/{name}", uid_of(node))
        except ApiError as error:
            self._failed(error)
        else:
            self.left.discard(name)
            self._log.info("node.deleted", node=name)

    def _failed(self, error: ApiError) -> None:
        self.cause = str(error)
        if error.code == HTTPStatus.FORBIDDEN:
            self._denied = True
            self.cause += " (a system:node identity cannot delete its Node; a ServiceAccount can)"


def _listing(names: Collection[str]) -> str:
    """Return the names as arguments for a command, with a count in place of any excess."""
    shown = " ".join(sorted(names)[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN} more"
    return shown
