"""Having a pod's images ready on the shared file system, before its job is submitted."""

from datetime import UTC, datetime
from typing import Any

from vknode import Container, Context, Pod, RetryLater, Run
from vknode.providers.slurm.link import CallError, Link
from vknode.providers.slurm.outbound import image_source

_PATIENCE = 30


async def prepare_images(
    link: Link, context: Context, run: Run, pod: Pod, *, starting: bool
) -> dict[str, Any]:
    """By container. Raises RetryLater until all are there."""
    images, by_source = {}, {}
    for container in (*pod.init_containers, *pod.containers):
        try:
            source = image_source(pod.manifest, container.image)
            if source not in by_source:
                by_source[source] = await _image(link, context, run, pod, container, starting)
        except ValueError as error:
            raise RetryLater(str(error), reason="InvalidImageName") from None
        except CallError as error:
            message = f"cannot pull {container.image}: {error}"
            raise RetryLater(message, reason="ErrImagePull") from None
        images[container.name] = by_source[source]
    return images


async def _image(
    link: Link, context: Context, run: Run, pod: Pod, container: Container, starting: bool
) -> Any:
    """`Always` is met by any pull since the pod was created, so that pods share it."""
    source, name = image_source(pod.manifest, container.image), container.image
    policy, reference = container.manifest.get("imagePullPolicy"), source.partition("://")[2]
    credentials = pod.credentials_for(reference) if reference else []
    created = pod.manifest["metadata"].get("creationTimestamp")
    max_age = None
    if policy == "Always" and starting and created:
        max_age = (datetime.now(UTC) - datetime.fromisoformat(created)).total_seconds()
    logins = [(login.username, login.password) for login in credentials]
    wanted = {"source": source, "logins": logins, "max_age": max_age}
    if image := await link.call("find_image", **wanted):
        return image
    if policy == "Never":
        message = f"the image {name} is not present, and imagePullPolicy is Never"
        raise RetryLater(message, reason="ErrImageNeverPull")
    context.event(run.key, "Pulling", f"Pulling image {name}")
    if not (image := await link.call("pull_image", **wanted, patience=_PATIENCE)):
        raise RetryLater(f"still pulling {name}", after=5, reason="Pulling")
    context.event(run.key, "Pulled", f"Pulled image {name}")
    return image
