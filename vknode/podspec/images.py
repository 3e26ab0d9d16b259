"""The names of images, and the registries that a pull secret is for.

An image is written `[HOST/]PATH[:TAG][@DIGEST]`. Its repository is the host and the path, with
Docker Hub's defaults filled in. Pull secrets are matched against that repository.
"""

import re
from fnmatch import fnmatchcase

_PATH_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
# What comes before the first slash is a host only if it is `localhost`, or has a dot, a colon or a
# capital. Otherwise it begins a path on Docker Hub.
_LOOKS_LIKE_A_HOST = r"(?=[^/]*[.:A-Z]|localhost/)"
_HOST_AND_PORT = r"(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[a-fA-F0-9:]+\])(?::[0-9]+)?"
_TAG = r"\w[\w.-]{0,127}"
_DIGEST = r"[a-z0-9]+:[a-f0-9]{32,}"
_IMAGE = re.compile(
    rf"(?:(?P<host>{_LOOKS_LIKE_A_HOST}{_HOST_AND_PORT})/)?"
    rf"(?P<path>{_PATH_PART}(?:/{_PATH_PART})*)"
    rf"(?::{_TAG})?(?:@{_DIGEST})?",
    re.ASCII,
)

# A pull secret may name a registry by the URL of its API, as in `https://index.docker.io/v1/`.
_API_VERSION = re.compile(r"^v[12](/|$)")

_HUB = "docker.io"
_HUB_ALIASES = (f"index.{_HUB}", f"registry-1.{_HUB}")


def image_repository(image: str) -> str:
    """Return an image's registry and path in full, such as `docker.io/library/app` for `app:1`.

    Raises ValueError if the text is not the name of an image.
    """
    match = _IMAGE.fullmatch(image)
    if not match:
        raise ValueError(f"{image!r} is not the name of an image")
    host = _canonical_host(match["host"] or _HUB)
    path = match["path"]
    if host == _HUB and "/" not in path:
        return f"{host}/library/{path}"
    return f"{host}/{path}"


def matches(registry: str, image: str) -> bool:
    """Say whether a pull secret's entry for `registry` is meant for an image.

    The rule is the kubelet's: a wildcard spans one part of the host, and a path is a prefix.
    """
    host, _, path = image_repository(image).partition("/")
    _, _, without_scheme = registry.rpartition("://")
    host_pattern, _, path_prefix = without_scheme.partition("/")
    path_prefix = _API_VERSION.sub("", path_prefix)
    return _host_matches(host, host_pattern) and path.startswith(path_prefix)


def _host_matches(host: str, pattern: str) -> bool:
    host_parts = _canonical_host(host).split(".")
    pattern_parts = _canonical_host(pattern).split(".")
    if len(host_parts) != len(pattern_parts):
        return False
    return all(map(fnmatchcase, host_parts, pattern_parts))


def _canonical_host(host: str) -> str:
    if host in _HUB_ALIASES:
        return _HUB
    return host.lower()
