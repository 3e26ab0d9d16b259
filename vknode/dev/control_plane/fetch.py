"""A program that installs conda-forge packages, for `binaries.py`.

Run it as `python -m vknode.dev.control_plane.fetch PREFIX SPEC...`. With `--newest` in place of the
prefix, it installs nothing, and prints the newest version that the one spec allows.

It prints progress on standard error, and the cause of a failure on standard output. It is a process
of its own because rattler's threads cannot be stopped, and crash an interpreter that shuts down.
"""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from vknode.system.disks import bytes_in

if TYPE_CHECKING:  # it is an optional dependency
    from rattler import RepoDataRecord

NEWEST = "--newest"
NOT_FOUND = 3
"""With this exit code, the platform has no such packages, and its name has been printed."""

_PROGRESS_INTERVAL = 5


async def _solve(specs: Sequence[str], index: Path) -> "list[RepoDataRecord]":
    from rattler import Gateway, VirtualPackage, solve

    gateway = Gateway(cache_dir=index)
    return await solve(
        ["conda-forge"], specs, gateway=gateway, virtual_packages=VirtualPackage.detect()
    )


async def _print_newest(spec: str) -> None:
    name, _, _ = spec.partition(" ")
    with tempfile.TemporaryDirectory(prefix="vknode-") as index:
        records = await _solve([spec], Path(index))
    (record,) = [record for record in records if record.name.normalized == name]
    print(record.version, flush=True)


async def _install(prefix: Path, specs: Sequence[str]) -> None:
    from rattler import install

    downloads = prefix / ".downloads"
    records = await _solve(specs, downloads / "index")
    megabytes = sum(record.size or 0 for record in records) // 10**6
    print(f"Downloading {len(records)} packages, {megabytes} MB", file=sys.stderr)
    await install(
        records, prefix, cache_dir=downloads / "packages", show_progress=sys.stderr.isatty()
    )
    shutil.rmtree(downloads)


async def _print_progress(prefix: Path | None) -> None:
    """Print a line now and then, for a log in which a progress bar would not show."""
    for turn in count(1):
        await asyncio.sleep(_PROGRESS_INTERVAL)
        unpacked = bytes_in(prefix) // 10**6 if prefix else 0
        seconds = turn * _PROGRESS_INTERVAL
        print(f"Still fetching after {seconds}s, with {unpacked} MB on disk", file=sys.stderr)


async def _run(target: str, specs: Sequence[str]) -> None:
    prefix = None if target == NEWEST else Path(target)
    progress = None if sys.stderr.isatty() else asyncio.create_task(_print_progress(prefix))
    if prefix:
        await _install(prefix, specs)
    else:
        await _print_newest(specs[0])
    if progress:
        progress.cancel()


def _main() -> NoReturn:
    from rattler import Platform
    from rattler.exceptions import SolverError

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C needs no shutdown either
    try:
        asyncio.run(_run(sys.argv[1], sys.argv[2:]))
    except SolverError:
        print(Platform.current(), flush=True)
        os._exit(NOT_FOUND)
    except Exception as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _main()
