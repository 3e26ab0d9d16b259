"""`pod.json`: the resolved pod, as the agent stages it for a job. This does no I/O.

The agent writes it with `stage_pod`, the login helper stores it in the job's directory, and the
runner turns it back into a `Pod` with `pod_from`. These are its keys:

    manifest        the pod's metadata and spec
    containers      each container's resolved command, variables, resources and mounts, by name
    volumes         each volume's kind, source and files, by name
    limits          the limits of the pod as a whole
    address         the text that stands for the pod's address in `containers`
    hostname        the pod's host name
    domain          the cluster's DNS domain
    images          each container's image by name, or null with `runtime: none`
    earlier_images  the paths of images that an update has replaced, but that may still run
    scratch         the `scratchDir` setting
    peers           lines for the hosts file, each as an address and its names
    own_network     whether the pod has a network of its own
    host_roots      the only directories that host volumes may be in, if there is such a limit

A file of an earlier release may lack `limits`, `scratch`, `peers` and `own_network`, and the two
keys that are optional anyway, `earlier_images` and `host_roots`.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypeAlias, TypedDict

from vknode.contract.pod import Container, File, Mount, Pod, Volume
from vknode.podspec.containers import containers_of
from vknode.podspec.names import ClusterDNS, HostsEntry

StagedPod: TypeAlias = dict[str, Any]
"""This is the content of a `pod.json`."""

_FIELDS_OF_A_MOUNT = ("volume", "path", "sub_path", "read_only")


class StagedImage(TypedDict):
    """This is an image that is ready on the shared file system."""

    path: str
    config: dict[str, Any]
    """It has the `Entrypoint`, `Cmd` and `WorkingDir` of an image that came from a registry."""
    checked: NotRequired[float]
    """The registry was last asked at this time, in seconds since 1970."""


def stage_pod(
    pod: Pod,
    *,
    images: Mapping[str, StagedImage] | None,
    domain: str,
    scratch_dir: str | None,
    host_roots: Sequence[Path] | None,
    own_network: bool = False,
) -> StagedPod:
    """Return what a job needs to run the pod.

    That is only what its containers get: no pull secret, and no unused key of a Secret.
    """
    # The address is that of a compute node, which Slurm has yet to choose.
    placeholder = f"address-of-{pod.uid}"
    placed = pod.with_addresses([placeholder])
    containers = (*placed.init_containers, *placed.containers)
    spec = dict(pod.manifest["spec"])
    spec.pop("ephemeralContainers", None)
    staged: StagedPod = {
        "manifest": {"metadata": pod.manifest["metadata"], "spec": spec},
        "address": placeholder,
        "hostname": pod.hostname,
        "domain": domain,
        "images": images,
        "limits": pod.limits,
        "scratch": scratch_dir,
        "peers": pod._peers,
        "own_network": own_network,
        "containers": {container.name: _encode_container(container) for container in containers},
        "volumes": {name: _encode_volume(volume) for name, volume in pod.volumes.items()},
    }
    if host_roots:
        staged["host_roots"] = [str(root) for root in host_roots]
    return staged


def pod_from(staged: StagedPod, addresses: Sequence[str]) -> Pod:
    """Return the staged pod, with these addresses in place of the agent's placeholder."""
    text = json.dumps(staged["containers"])
    resolved = json.loads(text.replace(staged["address"], ",".join(addresses)))
    manifest = staged["manifest"]
    metadata = manifest["metadata"]
    specs = containers_of(manifest)
    containers = [_decode_container(spec, resolved[spec["name"]]) for spec in specs]
    init_count = len(manifest["spec"].get("initContainers", ()))
    peers = () if has_own_network(staged) else staged.get("peers", ())
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        init_containers=containers[:init_count],
        containers=containers[init_count:],
        volumes={name: _decode_volume(volume) for name, volume in staged["volumes"].items()},
        pull_credentials=(),
        config_maps={},
        secrets={},
        manifest=manifest,
        limits=staged.get("limits", {}),
        hostname=staged["hostname"],
        _place=partial(pod_from, staged),
        _addresses=addresses,
        _cluster_dns=ClusterDNS(domain=staged["domain"]),
        _peers=[HostsEntry(address, tuple(names)) for address, names in peers],
    )


def image_of(staged: StagedPod, container: str) -> StagedImage:
    """Return the image of the container with this name."""
    image: StagedImage = staged["images"][container]
    return image


def has_own_network(staged: StagedPod) -> bool:
    return bool(staged.get("own_network"))


def host_roots_of(staged: StagedPod) -> list[Path] | None:
    """Return the only directories that host volumes may be in, or None if any is allowed."""
    roots = staged.get("host_roots")
    if roots is None:
        return None
    return [Path(root) for root in roots]


def images_in_use(staged: StagedPod | None) -> list[str]:
    """Return the paths of all the images that a container of the job may be running."""
    if not staged:
        return []
    images = staged.get("images") or {}
    current = [image["path"] for image in images.values()]
    return sorted({*current, *staged.get("earlier_images", ())})


def replacing(old: StagedPod | None, new: StagedPod) -> StagedPod:
    """Return what to store for an update.

    It keeps the old images from being cleaned away, and the pod on the network that it began with.
    """
    return new | {"earlier_images": images_in_use(old), "own_network": has_own_network(old or new)}


def _encode_container(container: Container) -> dict[str, Any]:
    return {
        "command": container.command,
        "args": container.args,
        "env": container.env,
        "requests": container.requests,
        "limits": container.limits,
        "mounts": [_encode_mount(mount) for mount in container.mounts],
    }


def _encode_mount(mount: Mount) -> dict[str, Any]:
    return {name: getattr(mount, name) for name in _FIELDS_OF_A_MOUNT}


def _decode_container(spec: dict[str, Any], encoded: dict[str, Any]) -> Container:
    mounts = [Mount(**mount) for mount in encoded["mounts"]]
    fields: dict[str, Any] = encoded | {"mounts": mounts}
    return Container(name=spec["name"], image=spec["image"], manifest=spec, **fields)


def _encode_volume(volume: Volume) -> dict[str, Any]:
    files = {}
    for path, file in volume.files.items():
        files[path] = (b64encode(file.data).decode(), file.mode)
    return {"kind": volume.kind, "source": volume.source, "files": files}


def _decode_volume(encoded: dict[str, Any]) -> Volume:
    files = {}
    for path, (data, mode) in encoded["files"].items():
        files[path] = File(data=b64decode(data), mode=mode)
    return Volume(kind=encoded["kind"], source=encoded["source"], files=files)
