"""The pytest plugin."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from vknode.local.control_plane import ControlPlane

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
    """A real control plane, shared by the whole test run."""
    with ControlPlane(
        kubernetes_version=pytestconfig.getoption("kubernetes_version"),
        bin_dir=pytestconfig.getoption("kubernetes_bin_dir"),
    ) as running:
        yield running


@pytest.fixture
def dev_cluster(request: pytest.FixtureRequest) -> Iterator["DevCluster"]:
    """A new cluster with Ready nodes. The marker of the same name gives its arguments."""
    from vknode.testing.dev_cluster import DevCluster

    options = {
        "kubernetes_version": request.config.getoption("kubernetes_version"),
        "bin_dir": request.config.getoption("kubernetes_bin_dir"),
    }
    given = {name: value for name, value in options.items() if value}
    marker = request.node.get_closest_marker("dev_cluster") or pytest.mark.dev_cluster.mark
    with DevCluster(*marker.args, **given | dict(marker.kwargs)) as running:
        yield running
