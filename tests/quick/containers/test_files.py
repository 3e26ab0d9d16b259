import pytest

from vknode import File
from vknode.containers.volumes.files import write_files
from vknode.system.trees import remove_tree


def visible(volume):
    return sorted(entry.name for entry in volume.iterdir() if not entry.name.startswith(".."))


def test_an_update_swaps_every_file_at_once_and_leaves_no_old_one(tmp_path):
    write_files(tmp_path, {"a": File(data=b"1"), "d/b": File(data=b"1", mode=0o400)}, None)
    first = (tmp_path / "..data").resolve()
    assert (tmp_path / "d/b").stat().st_mode & 0o777 == 0o400
    write_files(tmp_path, {"a": File(data=b"2"), ".c": File(data=b"2")}, None)
    assert (tmp_path / "a").readlink().parts == ("..data", "a")
    assert ((tmp_path / "a").read_text(), visible(tmp_path)) == ("2", [".c", "a"])
    assert not first.exists()


@pytest.mark.parametrize("path", ["/etc/x", "../x", "a/../../x", "..data", ".", ""])
def test_no_path_leads_out(tmp_path, path):
    with pytest.raises(ValueError, match="inside its volume"):
        write_files(tmp_path / "volume", {path: File(data=b"")}, None)
    assert list(tmp_path.iterdir()) == []


def test_removal_follows_no_link_and_opens_locked_directories(tmp_path):
    (locked := tmp_path / "pod/locked").mkdir(parents=True)
    (kept := tmp_path / "kept").mkdir()
    (kept / "file").touch()
    (locked / "link").symlink_to(kept)
    locked.chmod(0)
    remove_tree(tmp_path / "pod")
    assert list(tmp_path.rglob("*")) == [kept, kept / "file"]
