"""The pytest plugin."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from vknode.local.control_plane import ControlPlane


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vknode")
    group.addoption("--kubernetes-version", help="the version of the control_plane fixture")
    group.addoption("--kubernetes-bin-dir", type=Path, help="a directory with its programs")


@pytest.fixture(scope="session")
def control_plane(pytestconfig: pytest.Config) -> Iterator[ControlPlane]:
    """A real control plane, shared by the whole test run."""
    with ControlPlane(
        kubernetes_version=pytestconfig.getoption("kubernetes_version"),
        bin_dir=pytestconfig.getoption("kubernetes_bin_dir"),
    ) as running:
        yield running
