"""One attempt at running a pod, and how it is named."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

RUN_CONDITION = "vknode/Run"
# Keys name things in back ends, so this format is stored and can never change.
_KEY = re.compile(r"((vk1-[0-9a-f]{10})-[0-9a-f]{16})-([0-9]{1,9})(?:-([0-9]{1,3})-([0-9]{1,9}))?")


@dataclass(frozen=True, kw_only=True, slots=True)
class Run:
    """One attempt at a pod or, for a ContainerRuntime, at one container."""

    key: str
    """Unique to the cluster, node, pod and attempt; a DNS label of at most 55 characters.

    Name the back end's resources with it.
    """
    handle: str = ""
    """The latest `handle` that the provider reported. After a crash it may be missing."""
    node: str = ""
    container: str = ""
    """The container's name, where the call is about one."""
    manifest: Mapping[str, Any] | None = field(default=None, repr=False)
    """The pod with its last published status, or None for an orphan. Never change it."""

    @property
    def pod_key(self) -> str:
        """The key of the run that stands for the whole pod, as in `open_sandbox`."""
        return parts.pod_key if (parts := parse_key(self.key)) else self.key

    @property
    def attempt(self) -> int:
        """How many attempts at this pod or container came before this one."""
        if not (parts := parse_key(self.key)):
            return 0
        return parts.container[1] if parts.container else parts.attempt


@dataclass(frozen=True)
class KeyParts:
    node_prefix: str
    stem: str
    attempt: int
    container: tuple[int, int] | None
    """Its position in the pod, and its own attempt."""

    @property
    def pod_key(self) -> str:
        return f"{self.stem}-{self.attempt}"


def node_prefix(owner: str, node: str) -> str:
    return f"vk1-{_digest(f'{owner}/{node}')[:10]}"


def pod_stem(owner: str, node: str, uid: str) -> str:
    """A pod's key is this, a dash, and the attempt."""
    return f"{node_prefix(owner, node)}-{_digest(uid)[:16]}"


def container_key(pod_key: str, position: int, attempt: int) -> str:
    return f"{pod_key}-{position}-{attempt}"


def parse_key(key: str) -> KeyParts | None:
    """None for a name that no vknode made."""
    if not (match := _KEY.fullmatch(key)):
        return None
    container = (int(match[4]), int(match[5])) if match[4] else None
    return KeyParts(match[2], match[1], int(match[3]), container)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
