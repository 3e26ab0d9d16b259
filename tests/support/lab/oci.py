"""Container images in the OCI format, made without an engine."""

import hashlib
import io
import json
import tarfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tests.support.engines import run

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"


@dataclass(frozen=True)
class Layer:
    """An uncompressed tar file."""

    path: Path

    @cached_property
    def digest(self):
        with self.path.open("rb") as file:
            return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Image:
    layers: list[Layer]
    config: dict = field(default_factory=dict)


def pack(root, archive):
    """Make a layer whose digest depends only on the files' content and modes."""
    run("tar", "-C", root, "--sort=name", "--mtime=@0", "--numeric-owner", "-cf", archive, ".")


def append(archive, files):
    """Adds `files` to a tar file, which need not exist. Each is a path to copy, or its content."""
    with tarfile.open(archive, "a", dereference=True) as tar:
        for name, source in files.items():
            if isinstance(source, Path):
                tar.add(source, name)
            else:
                entry = tarfile.TarInfo(name)
                entry.size = len(source)
                tar.addfile(entry, io.BytesIO(source))


def digest_of(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def config_of(image):
    architecture = run("dpkg", "--print-architecture").strip()
    layers = {"type": "layers", "diff_ids": [layer.digest for layer in image.layers]}
    config = {"architecture": architecture, "os": "linux", "config": image.config, "rootfs": layers}
    return json.dumps(config).encode()


def manifest_of(image):
    layers = [
        {"mediaType": _LAYER, "digest": layer.digest, "size": layer.path.stat().st_size}
        for layer in image.layers
    ]
    config = _descriptor(_CONFIG, config_of(image))
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
    return json.dumps(manifest).encode()


def save(images, archive):
    """Writes `images`, which are keyed by name, to a tar file that containerd can import."""
    blobs = {}
    entries = []
    for name, image in images.items():
        manifest = manifest_of(image)
        for document in (manifest, config_of(image)):
            blobs[digest_of(document)] = document
        for layer in image.layers:
            blobs[layer.digest] = layer.path
        annotations = {"io.containerd.image.name": name}
        entries.append(_descriptor(MANIFEST, manifest) | {"annotations": annotations})

    files = {f"blobs/{digest.replace(':', '/')}": blob for digest, blob in blobs.items()}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": entries}).encode()
    files["oci-layout"] = json.dumps({"imageLayoutVersion": "1.0.0"}).encode()
    append(archive, files)


def _descriptor(media_type, content):
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}
