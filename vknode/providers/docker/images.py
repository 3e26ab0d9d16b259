"""Pulling images, with the credentials that match them."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from vknode.contract.images import image_repository
from vknode.contract.pod import PullCredential
from vknode.providers.docker.engine import Engine, EngineError


def image_path(image: str) -> str:
    """Raises ValueError for what is not an image's name."""
    image_repository(image)
    return f"/images/{image}/json"


def image_id(name: str, image: Any) -> str:
    """As a kubelet shows it. `image` is the engine's description of the image of this name."""
    by_repository = {_repository(digest): digest for digest in image.get("RepoDigests") or ()}
    by_repository.pop("", None)
    if not by_repository:  # it came from no registry
        return f"sha256:{image['Id'].removeprefix('sha256:')}"
    repository = named if (named := _repository(name)) in by_repository else min(by_repository)
    return f"{repository}@{by_repository[repository].partition('@')[2]}"


async def pull(engine: Engine, image: str, credentials: Sequence[PullCredential]) -> None:
    """Try each credential, or else none."""
    *earlier, last = [*map(_auth, credentials)] or [""]
    for auth in earlier:
        try:
            return await _pull(engine, image, auth)
        except EngineError:
            continue
    await _pull(engine, image, last)


def _repository(image: str) -> str:
    try:
        return image_repository(image)
    except ValueError:
        return ""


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
