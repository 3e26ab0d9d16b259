"""How a shim joins its pod's own network, which the pod's gateway in `host/network/` holds.

The shim does this before all else, so every command of the container is in that network, and any
namespaces that bubblewrap or Apptainer makes are inside the gateway's. `host/shim_config.py` writes
the config that is read here.
"""

import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vknode.host.shim import linux

_ANSWER_LIMIT = 4096
_MOST_NAMESPACES = 2
_ANSWER_TIMEOUT = 30


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Give an address for a Unix socket whose real path may be too long for one."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def join_network(config: Mapping[str, Any]) -> socket.socket:
    """Move this process into the network. Return a connection that ends when the gateway does."""
    gateway = socket.socket(socket.AF_UNIX)
    gateway.settimeout(_ANSWER_TIMEOUT)
    try:
        with short_address(Path(config["gateway"])) as address:
            gateway.connect(address)
        gateway.sendall(json.dumps(config["request"]).encode() + b"\n")
        _, namespaces, _, _ = socket.recv_fds(gateway, _ANSWER_LIMIT, _MOST_NAMESPACES)
    except OSError as error:
        raise OSError(f"cannot join the pod's network: {error}") from error
    if not namespaces:
        raise OSError("cannot join the pod's network: its gateway has ended")
    for namespace in namespaces:
        linux.setns(namespace)
        os.close(namespace)
    if config["names"]:
        _take_names(config["names"])
    return gateway


def _take_names(names: Mapping[str, Any]) -> None:
    """Take the pod's host name and its files in `/etc`, where no bubblewrap is going to."""
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWUTS)
    linux.mount("", Path("/"), linux.MS_REC | linux.MS_SLAVE)  # so no mount of ours shows outside
    for path, source in names["files"].items():
        if Path(path).exists():
            linux.mount(source, Path(path), linux.MS_BIND)
    if names["hostname"]:
        socket.sethostname(names["hostname"])
