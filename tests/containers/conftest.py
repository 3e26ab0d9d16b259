"""`make test-containers` runs this folder. It needs root, busybox-static and debootstrap."""

import pytest

from tests.support.dockerd import MEMORY_CGROUP, Dockerd
from tests.support.host import checked_host
from tests.support.podman import Podman


@pytest.fixture(params=["podman", "dockerd"])
def host(request):
    """Yield the node on which this tier runs the tests of `tests.shared`."""
    engine = None if request.param == "process" else request.getfixturevalue(request.param)
    yield from checked_host(request, engine)


@pytest.fixture(scope="session")
def podman():
    with Podman() as podman:
        yield podman


@pytest.fixture(scope="session")
def dockerd():
    with Dockerd() as dockerd:
        yield dockerd


@pytest.fixture(params=["podman", "dockerd"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def docker(request, engine):
    yield from checked_host(request, engine)


@pytest.fixture
def bridged(request):
    with Dockerd(bridge=True) as engine:
        for host in checked_host(request, engine):
            host.engine = engine
            yield host


@pytest.fixture
def without_memory_cgroup(request):
    if not MEMORY_CGROUP.is_mount():
        pytest.skip("only cgroup v1 can hide one controller from an engine")
    with Dockerd(memory_cgroup=False) as engine:
        yield from checked_host(request, engine)
