"""Limits on local storage, full disks, and what no process can be given."""

import pytest

from tests.shared.limits import *  # noqa: F403
from tests.support.api import condition
from tests.support.disks import filled, small_disk
from tests.support.waiting import until


@pytest.fixture
def disk(tmp_path):
    """Ask for it before `host`, so that it goes last."""
    with small_disk(tmp_path / "state") as disk:
        yield disk


# The disk needs root, so `process` is tested here too.
@pytest.mark.parametrize("host", ["process", "podman", "dockerd"], indirect=True)
def test_a_full_disk_shows_as_disk_pressure_until_it_has_room(disk, host):
    def pressure():
        return condition(host.space.api.node(host.space.name), "DiskPressure")["status"]

    host.start()
    assert pressure() == "False"
    with filled(disk):
        until(lambda: pressure() == "True", "the pressure")
    until(lambda: pressure() == "False", "its end")
