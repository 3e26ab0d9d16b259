"""Images as the engine has them: their paths in its API, their ids, and the request to pull one.

`pulls.py` decides when to pull, and with which logins.
"""

import base64
import json
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from vknode.podspec.images import image_repository
from vknode.providers.docker.client_config import Login, server_of
from vknode.providers.docker.engine import Engine, EngineError


def image_path(image: str) -> str:
    """Return the path at which the engine describes an image. Raises ValueError for a bad name."""
    image_repository(image)  # the check keeps a name from steering the request elsewhere
    return f"/images/{image}/json"


def image_id(name: str, image: Any) -> str:
    """Return the id that a kubelet would show for an image, which the engine has described."""
    digests = {}
    for reference in image.get("RepoDigests") or ():
        repository = _repository(reference)
        if repository:
            digests[repository] = reference.partition("@")[2]
    if not digests:  # it came from no registry
        return f"sha256:{image['Id'].removeprefix('sha256:')}"
    repository = _repository(name)
    if repository not in digests:  # it was tagged anew, so take any, but always the same
        repository = min(digests)
    return f"{repository}@{digests[repository]}"


def repositories_of(image: Any) -> set[str]:
    """Return the repositories in which the engine knows an image that it has described."""
    tags = image.get("RepoTags") or ()
    digests = image.get("RepoDigests") or ()
    return {_repository(name) for name in (*tags, *digests)}


async def pull(engine: Engine, image: str, logins: Sequence[Login]) -> Login | None:
    """Pull an image with the first login that works, and return that login.

    With no logins, the pull is anonymous. If all of them fail, the last one's error is raised.
    """
    if not logins:
        await _pull(engine, image, auth="")
        return None
    *earlier, last = logins
    for login in earlier:
        with suppress(EngineError):
            await _pull(engine, image, _auth(login, image))
            return login
    auth = _auth(last, image) if last else ""  # the host may have stored an empty login
    await _pull(engine, image, auth)
    return last


def _repository(image: str) -> str:
    """Return an image's repository in full, or an empty text if the name is not a valid one."""
    try:
        return image_repository(image)
    except ValueError:
        return ""


def _auth(login: Login, image: str) -> str:
    """Encode a login for the header `X-Registry-Auth`."""
    fields = login | {"serveraddress": server_of(image)}
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()


async def _pull(engine: Engine, image: str, auth: str) -> None:
    last_part = image.rpartition("/")[2]
    if ":" not in last_part:  # with no tag, Docker would pull them all
        image = f"{image}:latest"
    async with engine.stream("POST", "/images/create", auth=auth, fromImage=image) as progress:
        async for line in progress:
            error = _error_in(line)
            if error:  # which may follow a status of 200
                raise EngineError(HTTPStatus.INTERNAL_SERVER_ERROR, error)


def _error_in(line: bytes) -> str | None:
    """Return the error that a line of a pull's progress reports, if it reports one."""
    if not line.strip():
        return None
    news = json.loads(line)
    detail = news.get("errorDetail") or {}  # later engines send only this
    error: str | None = news.get("error") or detail.get("message")
    return error
