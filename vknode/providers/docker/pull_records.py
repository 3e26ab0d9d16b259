"""Which credentials have pulled which image, so that a cached private image stays private.

Only pulls with a pod's own secret leave a record. An image with no record is open to every pod:
it is public, came with the host's credentials, or was put there by the host's owner.

The records are in `pulls.json` of the state directory:

    version   1
    images    by image id and then by repository, the hashes of the logins that have pulled it
    pending   the repositories of pulls that have begun, and whose image has no record yet
"""

import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from vknode.contract.context import Context
from vknode.providers.docker.client_config import Login
from vknode.system.files import write_atomically

_VERSION = 1
_ANYONE = "*"
"""This stands in place of a hash if the image has also been pulled with no login of a pod's."""


class PullRecords:
    """This reads and edits `pulls.json`. It keeps no copy, so each question reads the file."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = anyio.Lock()
        self._pulls_under_way: Counter[str] = Counter()

    async def allow(
        self, image_id: str, repository: str, known_as: Collection[str], logins: Sequence[Login]
    ) -> bool:
        """Say whether a pod with these logins may use a cached image without asking its registry.

        The pod names the image in `repository`. The engine has it in the repositories `known_as`.
        """
        records = await run_sync(self._read)
        pulled_by = records["images"].get(image_id)
        if pulled_by is None:  # it is open, unless a pull with a secret may have just brought it
            return not any(name in records["pending"] for name in known_as)
        if all(_ANYONE in hashes for hashes in pulled_by.values()):
            return True
        offered = {_ANYONE, *map(_hash, logins)}
        return not offered.isdisjoint(pulled_by.get(repository, ()))

    @asynccontextmanager
    async def pending(self, repository: str) -> AsyncIterator[None]:
        """Surround a pull with a secret, whose image appears before it can be recorded.

        If the agent stops meanwhile, the repository stays pending until its next such pull.
        """
        self._pulls_under_way[repository] += 1
        try:
            async with self._editing() as records:
                records["pending"] = sorted({*records["pending"], repository})
            yield
        finally:
            self._pulls_under_way -= Counter([repository])  # which drops a count of 0
            async with self._editing() as records:
                if repository not in self._pulls_under_way:
                    records["pending"] = sorted({*records["pending"]} - {repository})

    async def add(self, image_id: str, repository: str, login: Login | None) -> None:
        """Record a pull. One that needed no login of a pod's opens the image to all."""
        async with self._editing() as records:
            is_restricted = image_id in records["images"] or repository in records["pending"]
            if login or is_restricted:
                pulled_by = records["images"].setdefault(image_id, {})
                entry = _hash(login) if login else _ANYONE
                pulled_by[repository] = sorted({*pulled_by.get(repository, ()), entry})

    async def image_ids(self) -> set[str]:
        """Return the ids of the images that have a record."""
        records = await run_sync(self._read)
        return set(records["images"])

    async def forget(self, image_ids: Collection[str]) -> None:
        async with self._editing() as records:
            for image_id in image_ids:
                records["images"].pop(image_id, None)

    @asynccontextmanager
    async def _editing(self) -> AsyncIterator[dict[str, Any]]:
        """Give the records to edit in place, and write them afterwards if they have changed."""
        async with self._lock:
            records = await run_sync(self._read)
            before = json.dumps(records)
            yield records
            if json.dumps(records) != before:
                await run_sync(self._write, records)

    def _path(self) -> Path:
        return self._context.state_dir / "pulls.json"

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path().read_bytes()))
        except FileNotFoundError:
            return {"version": _VERSION, "images": {}, "pending": []}
        except ValueError as error:
            message = f"{self._path()} is damaged: remove it, and the engine's private images"
            raise ValueError(message) from error

    def _write(self, records: dict[str, Any]) -> None:
        write_atomically(self._path(), json.dumps(records).encode())


def _hash(login: Login) -> str:
    return hashlib.sha256(json.dumps(login, sort_keys=True).encode()).hexdigest()
