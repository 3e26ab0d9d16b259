"""What the add-ons do with objects: put one in place, remove it, or follow a collection.

A kept cluster still has the objects of earlier runs, and those that the user has made. So `apply`
and `remove` assume nothing about what is there.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio

from vknode.concurrency.controller import Controller, Result
from vknode.concurrency.supervise import supervise
from vknode.kube.client import Client
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, name_of, uid_of
from vknode.telemetry.failures import FailureLog

_WORKERS = 8


async def apply(client: Client, collection: str, obj: Object) -> None:
    """Create an object, or patch the one that has its name."""
    try:
        await client.create(collection, obj)
    except Conflict:  # an earlier run has left it
        await client.patch(f"{collection}/{name_of(obj)}", obj)


async def remove(client: Client, path: str, is_ours: Callable[[Object], bool]) -> None:
    """Delete an object, if it exists and is not one that the user has made under that name."""
    obj = await client.find(path)
    if obj and is_ours(obj):
        with suppress(NotFound):
            await client.delete(path, uid_of(obj))


async def follow(
    connection: Connection, path: str, reconcile: Callable[[Client, Object], Awaitable[None]]
) -> None:
    """Call `reconcile` for each object whenever it changes, and again after an ApiError."""
    workers = Controller[str](_WORKERS)
    failures = FailureLog("dev.write", path=path)
    informer = Informer(connection.watches, path, {}, lambda uid, _: workers.queue.add(uid), uid_of)

    async def work(uid: str) -> Result:
        obj = informer.objects.get(uid)
        if not obj:
            return Result.DONE
        try:
            with suppress(Conflict, NotFound):  # the watch brings the news
                await reconcile(connection.requests, obj)
        except ApiError as error:
            failures.failed(str(error))
            return Result.ERROR
        return Result.DONE

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(supervise, "watch", informer.run)
        tasks.start_soon(supervise, "dev", partial(workers.run, work))
