"""A program that installs conda-forge packages: `python -m vknode.local.fetch PREFIX SPEC...`.

It prints progress on standard error, and the cause of a failure on standard output. It is a process
of its own because rattler's threads cannot be stopped, and crash an interpreter that shuts down.
"""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path


async def _install(prefix: Path, specs: Sequence[str]) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = prefix / ".downloads"
    records = await solve(
        ["conda-forge"],
        specs,
        gateway=Gateway(cache_dir=downloads / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    megabytes = sum(record.size or 0 for record in records) // 10**6
    print(f"Downloading {len(records)} packages, {megabytes} MB", file=sys.stderr)
    await install(
        records, prefix, cache_dir=downloads / "packages", show_progress=sys.stderr.isatty()
    )
    shutil.rmtree(downloads)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
