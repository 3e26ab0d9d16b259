"""A small disk that can be filled. It needs root."""

import shutil
from contextlib import contextmanager, suppress

from tests.support.engines import require_root, run


@contextmanager
def small_disk(path, size="2m"):
    require_root()
    path.mkdir(exist_ok=True)
    run("mount", "-t", "tmpfs", "-o", f"size={size},nr_inodes=2000", "tmpfs", path)
    try:
        yield path
    finally:
        run("umount", "--lazy", path)


@contextmanager
def filled(disk):
    """With neither a byte nor an inode left."""
    (filler := disk / "filler").mkdir()
    with suppress(OSError), (filler / "bytes").open("wb", buffering=0) as file:
        for _ in range(100_000):
            file.write(bytes(4096))
    with suppress(OSError):
        for number in range(100_000):
            (filler / str(number)).touch()
    try:
        yield
    finally:
        shutil.rmtree(filler, ignore_errors=True)
