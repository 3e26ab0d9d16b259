"""Registry credentials from image pull secrets."""

import base64
import json
from collections.abc import Iterator

import structlog

from vknode.contract.pod import PullCredential
from vknode.kube.objects import Object
from vknode.pods.resolve.sources import Contents, Data, Reference

log = structlog.get_logger()


def references(pod: Object) -> list[Reference]:
    secrets = pod["spec"].get("imagePullSecrets", ())
    return [Reference("secret", secret.get("name", "")) for secret in secrets]


def pull_credentials(pod: Object, contents: Contents) -> Iterator[PullCredential]:
    """As on a kubelet, a missing or malformed secret is passed over: the image may be public."""
    for reference in references(pod):
        try:
            yield from _parse(contents.whole(reference, optional=True))
        except (ValueError, LookupError, TypeError, AttributeError):
            log.warning("pull_secret.malformed", secret=reference.name)


def _parse(data: Data) -> Iterator[PullCredential]:
    if ".dockerconfigjson" in data:
        registries = json.loads(data[".dockerconfigjson"])["auths"]
    else:
        registries = json.loads(data.get(".dockercfg", b"{}"))
    for registry, entry in registries.items():
        username, password = entry.get("username", ""), entry.get("password", "")
        if entry.get("auth"):
            username, _, password = base64.b64decode(entry["auth"] + "==").decode().partition(":")
        yield PullCredential(registry=registry, username=username, password=password)
