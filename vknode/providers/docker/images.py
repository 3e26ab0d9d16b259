"""Pulling images, with the credentials that match them."""

import base64
import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from vknode.contract.pod import PullCredential
from vknode.providers.docker.engine import Engine, EngineError

_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_HOST = r"(?=[^/]*[.:A-Z]|localhost/)(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?"
_REFERENCE = re.compile(
    rf"(?:(?P<host>{_HOST})/)?(?P<path>{_PART}(?:/{_PART})*)"
    r"(?::\w[\w.-]{0,127})?(?:@[a-z0-9]+:[a-f0-9]{32,})?",
    re.ASCII,
)
_HUB = "docker.io"


def image_path(image: str) -> str:
    """Raises ValueError for what is not an image's name."""
    _repository(image)
    return f"/images/{image}/json"


def image_id(name: str, image: Any) -> str:
    """As a kubelet shows it. `image` is the engine's description of the image of this name."""
    digests = filter(_REFERENCE.fullmatch, image.get("RepoDigests") or ())
    by_repository = {_repository(digest): digest for digest in digests}
    if not by_repository:  # it came from no registry
        return f"sha256:{image['Id'].removeprefix('sha256:')}"
    named = _repository(name) if _REFERENCE.fullmatch(name) else ("", "")
    host, path = named if named in by_repository else min(by_repository)
    return f"{host}/{path}@{by_repository[host, path].partition('@')[2]}"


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
    host, path = _repository(image)
    pattern, _, prefix = registry.rpartition("://")[2].partition("/")
    prefix = re.sub(r"^v[12](/|$)", "", prefix)
    parts, patterns = (_canonical(name).split(".") for name in (host, pattern))
    return (
        len(parts) == len(patterns)
        and all(map(fnmatchcase, parts, patterns))
        and path.startswith(prefix)
    )


def _repository(image: str) -> tuple[str, str]:
    """The registry's host, and the path there."""
    if not (match := _REFERENCE.fullmatch(image)):
        raise ValueError(f"{image!r} is not the name of an image")
    host, path = _canonical(match["host"] or _HUB), match["path"]
    return host, f"library/{path}" if host == _HUB and "/" not in path else path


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
            news = json.loads(line) if line.strip() else {}
            # Later engines send only the second. Either may follow a status of 200.
            if error := news.get("error") or news.get("errorDetail", {}).get("message"):
                raise EngineError(500, error)
