"""What real pods need of this machine: bubblewrap for their volumes, and pasta for their network.

On Linux, a program that is not on the PATH is fetched once, as the control plane is. A machine that
cannot give pods one of the two still runs them, and is told what they lose.
"""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import structlog
from anyio.to_thread import run_sync

from vknode.dev.control_plane.binaries import fetch_package
from vknode.errors import FatalError
from vknode.host.host_view import usable_bubblewrap
from vknode.host.network.launch import why_no_pod_network

log = structlog.get_logger()

_PACKAGE_BY_PROGRAM = {"bwrap": "bubblewrap", "pasta": "passt"}


@dataclass(frozen=True, kw_only=True)
class PodTools:
    """This is what has been found to work on this machine."""

    directories: tuple[Path, ...]
    """These hold the programs that were fetched."""
    bubblewrap: str
    has_pod_network: bool


def fetch_missing_tools() -> tuple[Path, ...]:
    """Fetch the programs that are not on the PATH, and return their directories. This blocks."""
    if sys.platform != "linux":
        return ()
    directories = []
    for program, package in _PACKAGE_BY_PROGRAM.items():
        if shutil.which(program):
            continue
        try:
            directories.append(fetch_package(package))
        except FatalError as error:
            log.warning("real_pods.fetch_failed", package=package, error=str(error))
    return tuple(directories)


async def try_tools(directories: tuple[Path, ...]) -> PodTools:
    """Find out what works with the programs in these directories or on the PATH, and say so."""
    fetched = (shutil.which("bwrap", path=directory) for directory in directories)
    bubblewrap = next(filter(None, fetched), "bwrap")
    if not await usable_bubblewrap(bubblewrap):
        log.warning(
            "real_pods.no_mounts",
            cause="bubblewrap is missing, or may not make its namespaces",
            lost="real pods get no token, and one that mounts a volume waits",
        )
    lack = await run_sync(why_no_pod_network, directories)
    if lack:
        log.warning(
            "real_pods.host_network",
            cause=lack,
            lost="real pods share this machine's ports, and reach no Service but the API server",
        )
    return PodTools(directories=directories, bubblewrap=bubblewrap, has_pod_network=not lack)
