"""Measuring a tree that a workload has had its way with."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.agents import ROOT
from vknode.system.disks import bytes_in

MEBIBYTE = 2**20
MEASURE = """
import pathlib, sys
from vknode.system.disks import bytes_in
print(bytes_in(pathlib.Path(sys.argv[1])))
"""


def test_an_ordinary_user_measures_locked_directories_and_leaves_them_locked(tmp_path):
    volume = tmp_path / "volume"
    modes = {volume: 0o000, volume / "a": 0o600, volume / "a/b": 0o100}
    for directory in modes:
        directory.mkdir()
        (directory / "file").write_bytes(os.urandom(MEBIBYTE))
    (volume / "link").symlink_to(tmp_path)
    for directory in reversed(modes):
        directory.chmod(modes[directory])
    without_root = [] if os.geteuid() else ["unshare", "--map-user=1000", "--map-group=1000"]
    command = [*without_root, sys.executable, "-c", MEASURE, volume]
    used = int(subprocess.check_output(command, cwd=ROOT))
    for directory, mode in modes.items():
        assert directory.stat().st_mode & 0o777 == mode
        directory.chmod(0o700)
    assert used // MEBIBYTE == 3


def test_nothing_hides_at_the_end_of_a_long_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["x" * 200] * 30:
        Path(name).mkdir()
        os.chdir(name)
    Path("file").write_bytes(os.urandom(MEBIBYTE))
    assert bytes_in(tmp_path) // MEBIBYTE == 1
    Path("d/" * 256).mkdir(parents=True)
    assert bytes_in(tmp_path) > 2**50
