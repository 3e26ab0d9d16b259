"""How the guard of host paths knows a directory, wherever a pod has moved it."""

import pytest

from vknode import Mount, RetryLater
from vknode.providers.docker.host_paths import LABEL, check, label_for, writers_above


def mounted(path, **fields):
    path.mkdir(parents=True)
    return [Mount(volume="v", path="/v", local_path=path, **fields)]


def test_a_writer_is_found_after_its_directory_was_moved_above_the_path(tmp_path):
    containers = {
        "reader": {"Labels": {LABEL: label_for(mounted(tmp_path / "a", read_only=True))}},
        "moved": {"Labels": {LABEL: label_for(mounted(tmp_path / "x"))}},
        "beside": {"Labels": {LABEL: label_for(mounted(tmp_path / "y"))}},
        "plain": {"Labels": {}},
    }
    (tmp_path / "x").rename(tmp_path / "a/b")
    assert writers_above(mounted(tmp_path / "a/b/c"), containers) == ["moved"]


def test_a_path_that_was_replaced_since_the_containers_creation_is_refused(tmp_path):
    mounts = mounted(tmp_path / "a/b")
    labels = {LABEL: label_for(mounts)}
    check(mounts, labels)
    (tmp_path / "a").rename(tmp_path / "old")
    (tmp_path / "a").symlink_to("old")
    with pytest.raises(RetryLater, match="link"):
        check(mounts, labels)
    (tmp_path / "a").unlink()
    with pytest.raises(RetryLater, match="replaced"):
        check(mounted(tmp_path / "a/b"), labels)
