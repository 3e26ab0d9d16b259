"""The default version of Kubernetes, and what a first download says."""

import anyio
import pytest

from vknode.dev.control_plane import binaries, fetch


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "vknode"


def test_the_default_is_the_newest_at_first_and_then_stays(cache, monkeypatch, capsys):
    monkeypatch.setattr(binaries, "_run_fetch", lambda *_: "1.36.2")
    assert binaries.choose_version(None) == "1.36"
    assert "1.36" in capsys.readouterr().err
    monkeypatch.setattr(binaries, "_run_fetch", lambda *_: "1.37.0")
    (cache / "kubernetes-1.34").mkdir()
    assert binaries.choose_version(None) == "1.36"


def test_the_default_that_the_last_release_has_cached_stays(cache):
    (cache / "kubernetes-1.34").mkdir(parents=True)
    assert binaries.choose_version(None) == "1.34"


@pytest.mark.anyio
async def test_a_long_download_prints_its_progress(tmp_path, capsys):
    (tmp_path / "package").write_bytes(b"x" * 3_000_000)
    with anyio.move_on_after(11):
        await fetch._print_progress(tmp_path)
    assert capsys.readouterr().err.splitlines() == [
        f"Still fetching after {seconds}s, with 3 MB on disk" for seconds in (5, 10)
    ]
