"""The Dockerfile's image for the lab's registry, built on the stand-in base."""

import hashlib
import json
import shutil
import tempfile
import tomllib
from pathlib import Path

from tests.support.agents import ROOT
from tests.support.base_image import bootstrap_base, online
from tests.support.lab.debian import trim
from tests.support.lab.oci import Image, Layer, pack
from tests.support.podman import Podman
from tests.support.tools import cached


def built():
    """A build is kept while only the code changes, since installing the dependencies is slow."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    inputs = [project, *((ROOT / name).read_text() for name in ("Dockerfile", "constraints.txt"))]
    return cached(f"image-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:8]}", _build)


def current_image(archive):
    """The build, under a layer in `archive` that replaces its code with the working copy's."""
    build = built()
    details = json.loads((build / "details.json").read_text())
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        package = Path(root, details["package"].lstrip("/"))
        shutil.copytree(ROOT / "vknode", package, ignore=shutil.ignore_patterns("__pycache__"))
        (package / ".wh..wh..opq").touch()  # hides what the lower layer has in this directory
        pack(root, archive)
    return Image([Layer(build / "root.tar"), Layer(archive)], details["config"])


def _build(directory):
    with Podman() as podman:
        base = cached("bookworm", bootstrap_base) / "root.tar"
        argument = f"--build-arg=BASE_IMAGE={podman.import_image('localhost/base', base)}"
        image = podman.build("localhost/vknode", ROOT, argument, *online())
        script = "import vknode; print(*vknode.__path__)"
        package = podman("run", "--name=built", "--entrypoint=python3", image, "-c", script)
        podman("export", f"--output={directory / 'root.tar'}", "built")
        config = json.loads(podman("image", "inspect", image))[0]["Config"]
    trim(directory / "root.tar")
    details = {"config": config, "package": package.strip()}
    (directory / "details.json").write_text(json.dumps(details))
