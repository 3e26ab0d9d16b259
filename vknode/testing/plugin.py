"""The pytest plugin, with the fixtures `control_plane` and `dev_cluster`.

pytest loads it wherever vknode is installed, so it imports little until a fixture is used.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from vknode.dev.control_plane.plane import ControlPlane

if TYPE_CHECKING:
    from vknode.testing.dev_cluster import DevCluster


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vknode")
    group.addoption("--kubernetes-version", help="the version of the fixtures' control planes")
    group.addoption("--kubernetes-bin-dir", type=Path, help="a directory with its programs")


def pytest_configure(config: pytest.Config) -> None:
    marker = "dev_cluster(provider=None, **settings): the arguments of that fixture's DevCluster"
    config.addinivalue_line("markers", marker)


@pytest.fixture(scope="session")
def control_plane(pytestconfig: pytest.Config) -> Iterator[ControlPlane]:
    """Give a real control plane, which the whole test run shares."""
    with ControlPlane(
        kubernetes_version=pytestconfig.getoption("kubernetes_version"),
        bin_dir=pytestconfig.getoption("kubernetes_bin_dir"),
    ) as running:
        yield running


@pytest.fixture
def dev_cluster(request: pytest.FixtureRequest) -> Iterator["DevCluster"]:
    """Give a new cluster with Ready nodes. The marker of the same name has its arguments."""
    from vknode.testing.dev_cluster import DevCluster

    options = {
        "kubernetes_version": request.config.getoption("kubernetes_version"),
        "bin_dir": request.config.getoption("kubernetes_bin_dir"),
    }
    settings = {name: value for name, value in options.items() if value}
    arguments: tuple[Any, ...] = ()
    marker = request.node.get_closest_marker("dev_cluster")
    if marker:
        arguments = marker.args
        settings.update(marker.kwargs)
    with DevCluster(*arguments, **settings) as running:
        yield running
