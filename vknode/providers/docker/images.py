"""Pulling images, with the credentials that match them."""

import base64
import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from vknode.contract.pod import PullCredential
from vknode.providers.docker.engine import Engine, EngineError

_REFERENCE = re.compile(r"\w[\w.:@+-]*(/\w[\w.:@+-]*)*", re.ASCII)
_HUB = "docker.io"


def image_path(image: str) -> str:
    if not _REFERENCE.fullmatch(image):
        raise ValueError(f"{image!r} is not the name of an image")
    return f"/images/{image}/json"


async def pull(engine: Engine, image: str, credentials: Sequence[PullCredential]) -> None:
    """Try each credential that matches, the most specific first, or else none."""
    matching = [credential for credential in credentials if matches(credential.registry, image)]
    *earlier, last = [*map(_auth, sorted(matching, key=lambda c: -len(c.registry)))] or [""]
    for auth in earlier:
        try:
            return await _pull(engine, image, auth)
        except EngineError:
            continue
    await _pull(engine, image, last)


def matches(registry: str, image: str) -> bool:
    """By the kubelet's rule: a wildcard spans one part of the host, and a path is a prefix."""
    first, slash, rest = image.partition("/")
    named = slash and ("." in first or ":" in first or first == "localhost")
    host, path = (first, rest) if named else (_HUB, image if slash else f"library/{image}")
    pattern, _, prefix = registry.rpartition("://")[2].partition("/")
    prefix = re.sub(r"^v[12](/|$)", "", prefix)
    parts, patterns = (_canonical(name).split(".") for name in (host, pattern))
    return (
        len(parts) == len(patterns)
        and all(map(fnmatchcase, parts, patterns))
        and path.startswith(prefix)
    )


def _canonical(host: str) -> str:
    return _HUB if host in (f"index.{_HUB}", f"registry-1.{_HUB}") else host.lower()


def _auth(credential: PullCredential) -> str:
    fields = {"username": credential.username, "password": credential.password}
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()


async def _pull(engine: Engine, image: str, auth: str) -> None:
    # With no tag, Docker would pull them all.
    image = image if ":" in image.rpartition("/")[2] else f"{image}:latest"
    async with engine.stream("POST", "/images/create", auth=auth, fromImage=image) as progress:
        async for line in progress:
            if line.strip() and (error := json.loads(line).get("error")):
                raise EngineError(500, error)
