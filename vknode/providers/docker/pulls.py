"""Getting a container's image, as its pull policy and its pod's credentials allow.

All pods share the engine's images. So a pod may use one that is already there only if
`pull_records.py` says that it could have pulled it too. Otherwise the registry is asked again,
which `images.py` does.
"""

from typing import Any

import anyio

from vknode.containers.checks import check_image, missing_pull_secrets
from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import RetryLater
from vknode.podspec.images import image_repository
from vknode.providers.docker import images
from vknode.providers.docker.client_config import Login, host_logins
from vknode.providers.docker.engine import Engine
from vknode.providers.docker.pull_records import PullRecords


class Puller:
    """The puller decides whether an image must be pulled, and tells the pod in Events."""

    def __init__(self, engine: Engine, context: Context) -> None:
        self._engine = engine
        self._context = context
        self._records = PullRecords(context)

    async def pull_for(self, run: Run, pod: Pod) -> None:
        """Make sure that the engine has the container's image, and that the pod may use it."""
        container = pod.container(run.container)
        image = container.image
        policy = container.manifest["imagePullPolicy"]
        check_image(image)
        path = images.image_path(image)
        warning = missing_pull_secrets(pod)
        if warning:
            self._context.event(run.key, "FailedToRetrieveImagePullSecret", warning, warning=True)
        logins = [
            {"username": credential.username, "password": credential.password}
            for credential in pod.credentials_for(image)
        ]

        cached = None
        if policy != "Always":
            cached = await self._engine.find(path)
        if cached and await self._may_use(image, cached, logins):
            self._context.event(run.key, "Pulled", f"Image {image} is already present")
            return
        if policy == "Never":
            problem = "needs a pull secret that has pulled it" if cached else "is not present"
            message = f"the image {image} {problem}, and imagePullPolicy is Never"
            raise RetryLater(message, reason="ErrImageNeverPull")
        await self._pull(run, image, logins)

    async def pull_own(self, run: Run, image: str) -> None:
        """Make sure that the engine has an image that the provider itself needs."""
        cached = await self._engine.find(images.image_path(image))
        if not cached:
            logins = await self._host_logins(run, image)
            await images.pull(self._engine, image, logins)

    async def _may_use(self, image: str, cached: Any, logins: list[Login]) -> bool:
        known_as = images.repositories_of(cached)
        return await self._records.allow(cached["Id"], image_repository(image), known_as, logins)

    async def _pull(self, run: Run, image: str, logins: list[Login]) -> None:
        """Pull a pod's image. `logins` are those of the pod's own pull secrets."""
        self._context.event(run.key, "Pulling", f"Pulling image {image}")
        began = anyio.current_time()
        if logins:
            async with self._records.pending(image_repository(image)):
                await self._pull_and_record(run, image, logins)
            await self._forget_removed_images()
        else:
            await self._pull_and_record(run, image, logins)
        seconds = anyio.current_time() - began
        self._context.event(run.key, "Pulled", f"Pulled image {image} in {seconds:.1f}s")

    async def _pull_and_record(self, run: Run, image: str, logins: list[Login]) -> None:
        of_host = await self._host_logins(run, image)
        used = await images.pull(self._engine, image, [*logins, *of_host])
        pulled = await self._engine.call("GET", images.image_path(image))
        secret = None if used in of_host else used  # every pod may use the host's logins
        await self._records.add(pulled["Id"], image_repository(image), secret)

    async def _host_logins(self, run: Run, image: str) -> list[Login]:
        """Return the host's logins for an image, if the config lets pods use them.

        If they cannot be read, there is only a Warning, since the image may be public.
        """
        if not self._context.config.use_host_credentials:
            return []
        try:
            return await host_logins(image)
        except (OSError, ValueError) as error:
            message = f"Cannot read the host's credentials for {image}: {error}"
            self._context.event(run.key, "FailedToRetrieveHostCredentials", message, warning=True)
            return []

    async def _forget_removed_images(self) -> None:
        recorded = await self._records.image_ids()
        listed = await self._engine.call("GET", "/images/json", all="1")
        await self._records.forget(recorded - {image["Id"] for image in listed})
