"""Why a pod may not run on Slurm, as far as its manifest tells. This does no I/O."""

from collections.abc import Iterator, Mapping
from typing import Any

from vknode.podspec.containers import containers_of
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.images import image_source
from vknode.providers.slurm.networks import network_refusal
from vknode.providers.slurm.options import task_layout


def refusal_of_new_pod(config: SlurmConfig, manifest: Mapping[str, Any]) -> str | None:
    """Say why a pod may not be submitted, or return None if it may."""
    refusal = refusal_of_spec(config, manifest)
    if refusal:
        return refusal
    try:
        task_layout(config, manifest)
    except ValueError as error:
        return str(error)
    return network_refusal(config, manifest)


def refusal_of_spec(config: SlurmConfig, manifest: Mapping[str, Any]) -> str | None:
    """Say why a pod may not run, or return None if it may.

    This leaves out the guards, and its options of sbatch, which matter only until it is submitted.
    """
    return "; ".join(_problems(config, manifest)) or None


def _problems(config: SlurmConfig, manifest: Mapping[str, Any]) -> Iterator[str]:
    for spec in containers_of(manifest):
        if spec.get("volumeDevices"):
            yield "volumeDevices are not supported"
        mounts = spec.get("volumeMounts", ())
        if any(mount.get("recursiveReadOnly") == "Enabled" for mount in mounts):
            yield "recursiveReadOnly is not supported"
        if config.runtime == "none":
            if not spec.get("command"):
                yield f"container {spec['name']} has no command, and images are ignored here"
        elif not config.allow_host_path and _is_a_path(manifest, spec["image"]):
            yield f"the image {spec['image']} is a path, which needs `allowHostPath`"


def _is_a_path(manifest: Mapping[str, Any], image: str) -> bool:
    try:
        return image_source(manifest, image).startswith("/")
    except ValueError:
        return False  # the pod is admitted, and waits with InvalidImageName
