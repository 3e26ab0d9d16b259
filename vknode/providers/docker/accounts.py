"""A container's user and groups, from its security context and from its image's accounts.

An engine adds the groups that the image has for a user only if it is given no group. Kubernetes
adds them unless `supplementalGroupsPolicy` is Strict. Where the two rules differ, the image's
`/etc/passwd` and `/etc/group` are read, and the engine is told the result.
"""

import io
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

import anyio

from vknode.containers.checks import check_non_root
from vknode.providers.docker.engine import Engine, EngineError

_FILE_LIMIT = 4 * 2**20
_CLEAN_UP_DEADLINE = 5
_ROOT = "0"

# These are the columns of both files. The last is a user's primary group, or a group's members.
_NAME = 0
_ID = 2
_PRIMARY_GROUP = 3
_MEMBERS = 3


class ContainerUser(NamedTuple):
    """This is who a container runs as, in the engine's terms."""

    user: str
    """It is `USER` or `USER:GROUP`, or empty for the engine's default."""
    groups: list[str]
    """These are the supplemental groups."""


@dataclass(frozen=True)
class Accounts:
    """These are an image's `/etc/passwd` and `/etc/group`, with each line split into columns.

    A user may be given by name or by number.
    """

    users: Sequence[Sequence[str]] = ()
    groups: Sequence[Sequence[str]] = ()

    def primary_group(self, user: str) -> str:
        """Return the id of a user's own group, which is root's for a user who has no account."""
        account = self._account_of(user)
        return account[_PRIMARY_GROUP] if account else _ROOT

    def memberships(self, user: str) -> list[str]:
        """Return the ids of the groups that list a user as a member."""
        account = self._account_of(user)
        if not account or not account[_NAME]:
            return []
        return [group[_ID] for group in self.groups if account[_NAME] in group[_MEMBERS].split(",")]

    def _account_of(self, user: str) -> Sequence[str] | None:
        column = _ID if user.isdecimal() else _NAME
        for account in self.users:
            if account[column] == user:
                return account
        return None


class UserResolver:
    """This works out who a container runs as. It keeps the accounts of the last image it read."""

    def __init__(self, engine: Engine, scratch_name: str) -> None:
        self._engine = engine
        self._scratch = scratch_name
        self._lock = anyio.Lock()  # there is only one name for a scratch container
        self._latest_image = ""
        self._latest_accounts = Accounts()

    async def resolve(self, security: Mapping[str, Any], image: Any) -> ContainerUser:
        """Return the user for a security context. `image` is as the engine describes it."""
        user_and_group = _user_and_group(security, image["Config"].get("User") or "")
        user, _, group = user_and_group.partition(":")
        user = user or _ROOT
        groups = [*security.get("supplementalGroups", ()), security.get("fsGroup")]
        is_strict = security.get("supplementalGroupsPolicy") == "Strict"
        if is_strict and not group:  # the engine would add the image's groups, and must not
            accounts = await self._accounts(image["Id"])
            user_and_group = f"{user}:{accounts.primary_group(user)}"
        elif group and not is_strict:  # the engine would not add them, and must
            accounts = await self._accounts(image["Id"])
            groups += accounts.memberships(user)
        return ContainerUser(user_and_group, [str(gid) for gid in groups if gid is not None])

    async def _accounts(self, image_id: str) -> Accounts:
        async with self._lock:
            if self._latest_image != image_id:
                self._latest_accounts = await self._read_accounts(image_id)
                self._latest_image = image_id
            return self._latest_accounts

    async def _read_accounts(self, image_id: str) -> Accounts:
        """Read an image's accounts from a scratch container, which is never started.

        The API can read files only from a container.
        """
        await self._remove_scratch()  # a crash may have left it
        spec = {"Image": image_id, "Cmd": ["none"], "HostConfig": {"NetworkMode": "none"}}
        await self._engine.call("POST", "/containers/create", spec, name=self._scratch)
        try:
            users = await self._read_table("/etc/passwd")
            groups = await self._read_table("/etc/group")
            return Accounts(users, groups)
        finally:
            with anyio.move_on_after(_CLEAN_UP_DEADLINE, shield=True):
                await self._remove_scratch()

    async def _read_table(self, path: str) -> list[list[str]]:
        """Return the well-formed lines of a file of accounts. A missing file has none."""
        archive = bytearray()
        route = f"/containers/{self._scratch}/archive"
        try:
            async with self._engine.stream("GET", route, path=path) as content:
                async for piece in content.iter_any():
                    archive += piece
                    if len(archive) > _FILE_LIMIT:
                        raise ValueError(f"the image's {path} is larger than 4 MiB")
        except EngineError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return []
        rows = [line.strip().split(":") for line in _text_in(archive).splitlines()]
        return [row for row in rows if len(row) > _MEMBERS and row[_ID].isdecimal()]

    async def _remove_scratch(self) -> None:
        with suppress(EngineError):
            await self._engine.call("DELETE", f"/containers/{self._scratch}", v="1")


def _text_in(archive: bytearray) -> str:
    """Return the text of the only member of a tar archive, or none if that is no plain file."""
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
        member = tar.next()
        if not member or not member.isfile():
            return ""
        file = tar.extractfile(member)
        assert file
        return file.read(_FILE_LIMIT).decode(errors="replace")


def _user_and_group(security: Mapping[str, Any], of_image: str) -> str:
    """Return `USER` or `USER:GROUP`, from a security context and the `USER` of the image."""
    image_user = of_image.partition(":")[0] or _ROOT
    user = str(security.get("runAsUser", image_user))
    check_non_root(security, user)
    if "runAsGroup" in security:
        return f"{user}:{security['runAsGroup']}"
    if "runAsUser" in security:
        return user
    return of_image
