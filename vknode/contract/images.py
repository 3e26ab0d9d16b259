"""The names of images, and the registries that a pull secret is for."""

import re
from fnmatch import fnmatchcase

_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_HOST = r"(?=[^/]*[.:A-Z]|localhost/)(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?"
_REFERENCE = re.compile(
    rf"(?:(?P<host>{_HOST})/)?(?P<path>{_PART}(?:/{_PART})*)"
    r"(?::\w[\w.-]{0,127})?(?:@[a-z0-9]+:[a-f0-9]{32,})?",
    re.ASCII,
)
_HUB = "docker.io"


def image_repository(image: str) -> str:
    """The registry and path in full: `docker.io/library/app` for `app:1`. Raises ValueError."""
    if not (match := _REFERENCE.fullmatch(image)):
        raise ValueError(f"{image!r} is not the name of an image")
    host, path = _canonical(match["host"] or _HUB), match["path"]
    return f"{host}/library/{path}" if host == _HUB and "/" not in path else f"{host}/{path}"


def matches(registry: str, image: str) -> bool:
    """By the kubelet's rule: a wildcard spans one part of the host, and a path is a prefix."""
    host, _, path = image_repository(image).partition("/")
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
