"""A container's user and groups, from its security context and from its image's accounts."""

import io
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio

from vknode.contract.state import RetryLater
from vknode.providers.docker.engine import Engine, EngineError

_FILE_LIMIT = 4 * 2**20


class Identity(NamedTuple):
    user: str
    """`USER` or `USER:GROUP`."""
    groups: list[str]


@dataclass(frozen=True)
class Accounts:
    """The fields of each line of an image's `/etc/passwd` and `/etc/group`."""

    users: Sequence[Sequence[str]] = ()
    groups: Sequence[Sequence[str]] = ()

    def primary_group(self, user: str) -> str:
        return self._entry(user)[3]

    def memberships(self, user: str) -> list[str]:
        name = self._entry(user)[0]
        return [fields[2] for fields in self.groups if name and name in fields[3].split(",")]

    def _entry(self, user: str) -> Sequence[str]:
        column = 2 if user.isdecimal() else 0
        return next((fields for fields in self.users if fields[column] == user), ("", "", "", "0"))


class Identities:
    """An engine adds the groups that the image has for a user only if it is given no group.

    Kubernetes leaves that to `supplementalGroupsPolicy`. Where the two differ, we read the image.
    """

    def __init__(self, engine: Engine, scratch_name: str) -> None:
        self._engine, self._scratch = engine, scratch_name
        self._lock = anyio.Lock()
        self._latest: tuple[str, Accounts] = "", Accounts()

    async def of(self, security: Mapping[str, Any], image: Any) -> Identity:
        """`image` is as the engine describes it."""
        whole = _user(security, image["Config"].get("User") or "")
        groups = [*security.get("supplementalGroups", ()), security.get("fsGroup")]
        user, _, group = whole.partition(":")
        strict, user = security.get("supplementalGroupsPolicy") == "Strict", user or "0"
        if strict and not group:
            whole = f"{user}:{(await self._accounts(image['Id'])).primary_group(user)}"
        elif group and not strict:
            groups += (await self._accounts(image["Id"])).memberships(user)
        return Identity(whole, [str(group) for group in groups if group is not None])

    async def _accounts(self, image: str) -> Accounts:
        """The API reads files only from a container, so one is made, and never started."""
        async with self._lock:
            if self._latest[0] != image:
                await self._remove_scratch()  # a crash may have left it
                spec = {"Image": image, "Cmd": ["none"], "HostConfig": {"NetworkMode": "none"}}
                await self._engine.call("POST", "/containers/create", spec, name=self._scratch)
                try:
                    tables = await self._table("/etc/passwd"), await self._table("/etc/group")
                    self._latest = image, Accounts(*tables)
                finally:
                    with anyio.move_on_after(5, shield=True):
                        await self._remove_scratch()
            return self._latest[1]

    async def _table(self, path: str) -> list[list[str]]:
        archive, route = bytearray(), f"/containers/{self._scratch}/archive"
        try:
            async with self._engine.stream("GET", route, path=path) as content:
                async for piece in content.iter_any():
                    if len(archive := archive + piece) > _FILE_LIMIT:
                        raise ValueError(f"the image's {path} is larger than 4 MiB")
        except EngineError as error:
            if error.status != 404:
                raise
            return []
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
            member = tar.next()
            file = tar.extractfile(member) if member and member.isfile() else None
            lines = file.read(_FILE_LIMIT).decode(errors="replace").splitlines() if file else []
        rows = (line.strip().split(":") for line in lines)
        return [fields for fields in rows if len(fields) >= 4 and fields[2].isdecimal()]

    async def _remove_scratch(self) -> None:
        with suppress(EngineError):
            await self._engine.call("DELETE", f"/containers/{self._scratch}", v="1")


def _user(security: Mapping[str, Any], image_user: str) -> str:
    user = str(security.get("runAsUser", image_user.partition(":")[0] or 0))
    if security.get("runAsNonRoot") and not (user.isdecimal() and int(user)):
        message = f"it has runAsNonRoot, but its user {user!r} may be root: set runAsUser"
        raise RetryLater(message, reason="CreateContainerConfigError")
    if "runAsGroup" in security:
        return f"{user}:{security['runAsGroup']}"
    return user if "runAsUser" in security else image_user
