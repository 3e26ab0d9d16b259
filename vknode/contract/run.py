"""A run, which is one attempt at a pod or a container, and the key that names it.

    vk1-NODE-POD-ATTEMPT                     a pod's run; without the attempt, it is the *stem*
    vk1-NODE-POD-ATTEMPT-POSITION-ATTEMPT    the run of one of its containers

NODE is a hash of the cluster and the node's name, and POD is a hash of the pod's UID.
"""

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
    """This is one attempt at a pod or, for a ContainerRuntime, at one container."""

    key: str
    """This DNS label of at most 55 characters is unique to the cluster, node, pod and attempt.

    Name the back end's resources with it.
    """
    handle: str = ""
    """This is the latest `handle` that the provider reported. After a crash it may be missing."""
    node: str = ""
    container: str = ""
    """This names the container, if the call is about one."""
    manifest: Mapping[str, Any] | None = field(default=None, repr=False)
    """This is the pod with its last published status, or None for an orphan. Never change it."""

    @property
    def pod_key(self) -> str:
        """Return the key of the run that stands for the whole pod, as in `open_sandbox`."""
        parts = parse_key(self.key)
        return parts.pod_key if parts else self.key

    @property
    def attempt(self) -> int:
        """Return how many attempts at this pod or container came before this one."""
        parts = parse_key(self.key)
        if not parts:
            return 0
        return parts.container[1] if parts.container else parts.attempt


@dataclass(frozen=True)
class KeyParts:
    """These are the parts of a key. `attempt` is that of the pod."""

    node_prefix: str
    stem: str
    attempt: int
    container: tuple[int, int] | None
    """A container's key also has its position in the pod, and its own attempt."""

    @property
    def pod_key(self) -> str:
        return f"{self.stem}-{self.attempt}"


def node_prefix(owner: str, node: str) -> str:
    """Return what every key of this node begins with."""
    return f"vk1-{_digest(f'{owner}/{node}')[:10]}"


def pod_stem(owner: str, node: str, uid: str) -> str:
    """Return what every key of this pod begins with. A dash and the attempt follow."""
    return f"{node_prefix(owner, node)}-{_digest(uid)[:16]}"


def container_key(pod_key: str, position: int, attempt: int) -> str:
    return f"{pod_key}-{position}-{attempt}"


def parse_key(key: str) -> KeyParts | None:
    """Return the parts of a key, or None for a name that no vknode has made."""
    match = _KEY.fullmatch(key)
    if not match:
        return None
    stem, prefix, attempt, position, container_attempt = match.groups()
    container = (int(position), int(container_attempt)) if position else None
    return KeyParts(prefix, stem, int(attempt), container)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
