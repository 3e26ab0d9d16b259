"""Having a pod's images ready on the shared file system, before its job is submitted.

So no allocation is spent waiting for a download. This side says what is wanted, and records the
Events. `login/images.py` pulls and converts.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from vknode import Container, Context, Pod, RetryLater, Run, image_repository
from vknode.providers.slurm.annotations import IMAGE_ROOT
from vknode.providers.slurm.formats.calls import CallError, ImageQuery, LoginCalls
from vknode.providers.slurm.formats.pod_file import StagedImage

_PATIENCE = 30
"""A start waits so many seconds for a pull. Then it gives up its slot, and is tried again."""
_AT_ONCE = 0.5
"""A start that is tried again this soon is not announced as a failure."""


class SiteImages:
    """This gets the images of a node's pods to the site."""

    def __init__(self, calls: LoginCalls, context: Context) -> None:
        self._calls = calls
        self._context = context
        self._pulling: dict[str, str] = {}  # the image that each run waits for

    async def prepare(self, run: Run, pod: Pod, *, starting: bool) -> dict[str, StagedImage]:
        """Return each container's image by name. Raise RetryLater until all of them are there."""
        images = {}
        by_source = {}
        for container in (*pod.init_containers, *pod.containers):
            try:
                source = image_source(pod.manifest, container.image)
                if source not in by_source:
                    query = _query_for(pod, container, source, starting=starting)
                    by_source[source] = await self._find_or_pull(run, container, query)
            except ValueError as error:
                raise RetryLater(str(error), reason="InvalidImageName") from None
            except CallError as error:
                message = f"cannot pull {container.image}: {error}"
                raise RetryLater(message, reason="ErrImagePull") from None
            images[container.name] = by_source[source]
        return images

    def forget(self, key: str) -> None:
        """Stop remembering which image a run waits for."""
        self._pulling.pop(key, None)

    async def _find_or_pull(self, run: Run, container: Container, query: ImageQuery) -> StagedImage:
        name = container.image
        image = await self._calls.find_image(query)
        if not image:
            image = await self._pull(run, container, query)
        if self._pulling.get(run.key) == name:
            self.forget(run.key)
            self._context.event(run.key, "Pulled", f"Pulled image {name}")
        return image

    async def _pull(self, run: Run, container: Container, query: ImageQuery) -> StagedImage:
        name = container.image
        if container.manifest.get("imagePullPolicy") == "Never":
            message = f"the image {name} is not present, and imagePullPolicy is Never"
            raise RetryLater(message, reason="ErrImageNeverPull")
        if self._pulling.get(run.key) != name:
            self._pulling[run.key] = name
            self._context.event(run.key, "Pulling", f"Pulling image {name}")
        image = await self._calls.pull_image(query, _PATIENCE)
        if not image:
            raise RetryLater(f"Pulling image {name}", after=_AT_ONCE, reason="Pulling")
        return image


def image_source(manifest: Mapping[str, Any], image: str) -> str:
    """Return an image's path at the site, or its URL for `apptainer pull`. Raises ValueError."""
    image = _under_image_root(manifest, image)
    if image.startswith("/"):
        return image
    scheme, _, name = image.rpartition("://")
    if scheme not in ("", "docker", "oras"):
        raise ValueError(f"the image {image} is neither docker://, oras:// nor a path")
    image_repository(name)  # this raises ValueError if the name is malformed
    scheme = scheme or "docker"
    return f"{scheme}://{_without_needless_tag(name)}"


def _under_image_root(manifest: Mapping[str, Any], image: str) -> str:
    """Put the pod's annotated prefix before an image that is neither a path nor a URL."""
    if image.startswith("/") or "://" in image:
        return image
    annotations = manifest["metadata"].get("annotations", {})
    root: str = annotations.get(IMAGE_ROOT, "").strip()
    if root.startswith("/"):
        return str(PurePosixPath(root, image))
    return root + image


def _without_needless_tag(name: str) -> str:
    """Drop the tag of a name that also has a digest, since Apptainer does not take both."""
    tagged, at, digest = name.partition("@")
    has_tag = ":" in tagged.rpartition("/")[2]  # a colon further left is a registry's port
    if not (at and has_tag):
        return name
    repository = tagged.rpartition(":")[0]
    return f"{repository}@{digest}"


def _query_for(pod: Pod, container: Container, source: str, *, starting: bool) -> ImageQuery:
    reference = source.partition("://")[2]  # a path has none
    credentials = pod.credentials_for(reference) if reference else []
    created = pod.manifest["metadata"].get("creationTimestamp")
    max_age = None
    if container.manifest.get("imagePullPolicy") == "Always" and starting and created:
        # Any pull since the pod was created will do, so the pods of a burst share one.
        max_age = (datetime.now(UTC) - datetime.fromisoformat(created)).total_seconds()
    logins = [(login.username, login.password) for login in credentials]
    return {"source": source, "logins": logins, "max_age": max_age}
