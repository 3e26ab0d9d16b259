"""A pod as the runner reads it from `pod.json`, and where its images come from. No I/O."""

from base64 import b64encode
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from vknode import Container, Pod, Volume, image_repository

_IMAGE_ROOT = "slurm-job.vk.io/image-root"


def staged(pod: Pod, images: Mapping[str, Any] | None, domain: str) -> dict[str, Any]:
    """It holds only what containers get: no pull secret, and no unused key of a Secret."""
    placed = pod.with_addresses([address := f"address-of-{pod.uid}"])
    metadata, spec = pod.manifest["metadata"], dict(pod.manifest["spec"])
    spec.pop("ephemeralContainers", None)
    return {
        "manifest": {"metadata": metadata, "spec": spec},
        "address": address,
        "hostname": pod.hostname,
        "domain": domain,
        "images": images,
        "containers": {
            c.name: _container(c) for c in (*placed.init_containers, *placed.containers)
        },
        "volumes": {name: _volume(volume) for name, volume in pod.volumes.items()},
    }


def image_source(manifest: Mapping[str, Any], image: str) -> str:
    """A path on the cluster, or a URL for `apptainer pull`. Raises ValueError."""
    root = manifest["metadata"].get("annotations", {}).get(_IMAGE_ROOT, "").strip()
    if not (image.startswith("/") or "://" in image):
        image = str(PurePosixPath(root, image)) if root.startswith("/") else root + image
    if image.startswith("/"):
        return image
    scheme, _, name = image.rpartition("://")
    if scheme not in ("", "docker", "oras"):
        raise ValueError(f"the image {image} is neither docker://, oras:// nor a path")
    image_repository(name)
    repository, at, digest = name.partition("@")
    if at and ":" in repository.rpartition("/")[2]:  # Apptainer takes a tag or a digest, not both
        name = f"{repository.rpartition(':')[0]}@{digest}"
    return f"{scheme or 'docker'}://{name}"


def _container(container: Container) -> dict[str, Any]:
    fields = ("volume", "path", "sub_path", "read_only")
    return {
        "command": container.command,
        "args": container.args,
        "env": container.env,
        "requests": container.requests,
        "limits": container.limits,
        "mounts": [{name: getattr(mount, name) for name in fields} for mount in container.mounts],
    }


def _volume(volume: Volume) -> dict[str, Any]:
    files = {path: (b64encode(f.data).decode(), f.mode) for path, f in volume.files.items()}
    return {"kind": volume.kind, "source": volume.source, "files": files}
