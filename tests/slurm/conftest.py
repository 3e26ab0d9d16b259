"""Each test process has a site of its own. Each test also checks that its pods leave nothing."""

from dataclasses import replace

import pytest

from tests.kubelet.lab import images
from tests.kubelet.lab.registry import serve_registry
from tests.support.site.cluster import Site
from tests.support.site.node import SlurmNode, checked
from vknode.dev.control_plane.ports import reserve_port


@pytest.fixture(scope="session")
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="session")
def site_registries(site):
    """Serves registries that only the login node reaches."""
    catalogue = images.catalogue()  # it may download, which the login node cannot
    return site.login.in_network(_serve_registries, catalogue)


@pytest.fixture(scope="session")
def registries():
    """Serves registries on this machine's loopback, for a Slurm of one host."""
    return _serve_registries(images.catalogue())


@pytest.fixture
def remote(request, site, site_registries):
    """Yields a node whose agent reaches the site over SSH, as its ordinary user."""
    directory = site.user_directory()
    config = site.config(site.shared / "work dir")
    yield from checked(SlurmNode(request, site, config, site_registries, directory))


def _serve_registries(catalogue):
    """Returns the addresses of a public registry, and of one for `reader:secret`."""

    def find_image(name):
        if name == "ubuntu":  # the docs name it, and rely on /usr/bin being on its PATH
            return replace(catalogue("busybox"), config={"Env": ["PATH=/usr/bin:/bin"]})
        return catalogue(name)

    public = f"localhost:{reserve_port()}"
    private = f"localhost:{reserve_port()}"
    serve_registry(public, find_image)
    serve_registry(private, find_image, "reader:secret")
    return public, private
