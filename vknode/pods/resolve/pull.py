"""This module reads registry credentials from a pod's image pull secrets. It does no I/O.

They all go into the `Pod`. Which of them fit an image is decided where the image is pulled.
"""

import base64
import json
from collections.abc import Iterator

import structlog

from vknode.contract.pod import PullCredential
from vknode.kube.objects import Object
from vknode.pods.resolve.sources import Contents, Data, Reference

log = structlog.get_logger()


def references(manifest: Object) -> list[Reference]:
    """Return the Secrets that a pod names for pulling its images."""
    secrets = manifest["spec"].get("imagePullSecrets", ())
    return [Reference("secret", secret.get("name", "")) for secret in secrets]


def pull_credentials(manifest: Object, contents: Contents) -> Iterator[PullCredential]:
    """Yield the credentials in a pod's image pull secrets.

    As on a kubelet, a missing or malformed Secret is passed over: the image may be public.
    """
    for reference in references(manifest):
        try:
            yield from _credentials_in(contents.whole(reference, optional=True))
        except (ValueError, LookupError, TypeError, AttributeError):
            log.warning("pull_secret.malformed", secret=reference.name)


def _credentials_in(data: Data) -> Iterator[PullCredential]:
    """Yield the credentials of a Secret in either of Docker's two formats."""
    if ".dockerconfigjson" in data:
        registries = json.loads(data[".dockerconfigjson"])["auths"]
    else:
        registries = json.loads(data.get(".dockercfg", b"{}"))
    for registry, entry in registries.items():
        if entry.get("auth"):
            # The padding may have been left out, and too much of it does no harm.
            login = base64.b64decode(entry["auth"] + "==").decode()
            username, _, password = login.partition(":")
        else:
            username = entry.get("username", "")
            password = entry.get("password", "")
        yield PullCredential(registry=registry, username=username, password=password)
