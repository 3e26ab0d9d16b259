"""What a kubelet or its runtime would refuse, and what the pod alone shows. No I/O.

The runtimes share these, so that the mock refuses just what the real ones do. Each check raises
RetryLater with the reason that a kubelet shows.
"""

from collections.abc import Mapping
from typing import Any

from vknode.contract.pod import Pod
from vknode.contract.state import RetryLater
from vknode.podspec.containers import containers_of
from vknode.podspec.images import image_repository
from vknode.podspec.values import parse_quantity

LEAST_MEMORY_TO_START = 2**20
"""No process starts within a lower limit. One that is lower is nearly always `128m` for `128Mi`."""

_HOSTNAME_LIMIT = 64  # this is Linux's HOST_NAME_MAX
_NO_SANDBOX = "FailedCreatePodSandBox"


def check_image(image: str) -> None:
    try:
        image_repository(image)
    except ValueError as error:
        raise RetryLater(str(error), reason="InvalidImageName") from error


def check_non_root(security: Mapping[str, Any], user: str) -> None:
    """Check `runAsNonRoot`, given the number or the name of the user that a container would be."""
    may_be_root = not user.isdecimal() or int(user) == 0
    if security.get("runAsNonRoot") and may_be_root:
        message = f"it has runAsNonRoot, but its user {user!r} may be root: set runAsUser"
        raise RetryLater(message, reason="CreateContainerConfigError")


def check_hostname(hostname: str) -> None:
    if len(hostname) > _HOSTNAME_LIMIT:
        message = f"the host name {hostname} is longer than {_HOSTNAME_LIMIT} characters"
        raise RetryLater(message, reason=_NO_SANDBOX)


def check_memory_of_pod(manifest: Mapping[str, Any]) -> None:
    """Check that a pod's own limit, or else the sum of its containers', leaves room to start."""
    limit = _memory_limit(manifest["spec"])
    if not limit:
        for spec in containers_of(manifest):
            own = _memory_limit(spec)
            limit += own
            if not own or limit >= LEAST_MEMORY_TO_START:
                return
    if limit < LEAST_MEMORY_TO_START:
        raise RetryLater(_too_little_memory("pod", limit), reason=_NO_SANDBOX)


def why_no_start(pod: Pod, name: str) -> str | None:
    """Say why the process of a container could never be started, if so."""
    container = pod.container(name)
    limit = container.limits.get("memory", 0)
    if 0 < limit < LEAST_MEMORY_TO_START:
        return _too_little_memory("container", limit)
    # A runtime's own complaint about a NUL byte would name no variable, or quote it.
    for variable, value in container.env.items():
        if "\0" in value:
            return (
                f"the variable {variable} has a NUL byte, which no process can be given:"
                " mount binary data as a file"
            )
    return None


def check_memory_is_above_usage(limit: float, used: int) -> None:
    """Refuse to resize a running container to a memory limit that would kill it. 0 is no limit."""
    if 0 < limit <= used:
        raise RetryLater(f"it uses {used} bytes of memory, and its new limit is {limit:.0f}")


def missing_pull_secrets(pod: Pod) -> str | None:
    """Return the message of the Warning `FailedToRetrieveImagePullSecret`, if one is due."""
    named = {secret.get("name") for secret in pod.manifest["spec"].get("imagePullSecrets", ())}
    missing = sorted(name for name in named if name and name not in pod.secrets)
    if not missing:
        return None
    return f"The image pull secrets {', '.join(missing)} were not found, so a pull may fail"


def _memory_limit(spec: Mapping[str, Any]) -> float:
    text = spec.get("resources", {}).get("limits", {}).get("memory")
    return float(parse_quantity(text)) if text else 0


def _too_little_memory(whose: str, limit: float) -> str:
    return f"the {whose}'s memory limit is only {limit:g} bytes. `m` means thousandths: write `Mi`"
