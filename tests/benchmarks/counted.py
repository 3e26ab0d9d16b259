"""Runs vknode and counts its function calls. Its arguments: FILE, and then vknode's own.

On each SIGUSR1, the profile since the last one is written to FILE, for `pstats` to read.
"""

import cProfile
import signal
import sys
from pathlib import Path

from vknode.cli.main import main

path = Path(sys.argv.pop(1))
profile = cProfile.Profile()


def write_profile(*_):
    unfinished = path.with_suffix(".new")
    profile.dump_stats(unfinished)
    unfinished.rename(path)
    profile.clear()
    profile.enable()


signal.signal(signal.SIGUSR1, write_profile)
profile.enable()
main()
