"""Keeping the names of a pod's peers current in its `/etc/hosts`. This blocks.

The file is mounted into running containers, so it cannot be replaced. It is rewritten in place,
with one write, and never gets shorter, so a reader never finds it empty or cut off. Whatever a
container has added to it stays.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vknode.podspec.names import HOSTS_HEADING, HostsEntry

_BEGIN = b"# Peers of this pod, which vknode keeps up to date.\n"
_END = b"# End of the peers.\n"
_SECTION = re.compile(re.escape(_BEGIN) + b".*?" + re.escape(_END), re.DOTALL)
_SIZE_LIMIT = 16 * 2**20  # a container may have written anything there


def write_peers(directory: Path, peers: Sequence[HostsEntry]) -> None:
    """Put these entries into each hosts file that `etc.py` has stored in a directory."""
    if not directory.exists():
        return
    lines = b"".join(entry.line().encode() for entry in peers)
    for path in directory.iterdir():
        with open(path, "r+b", buffering=0, opener=_open_no_link) as file:
            old = file.read(_SIZE_LIMIT)
            is_hosts_file = old.startswith(HOSTS_HEADING.encode()) or _BEGIN in old
            if is_hosts_file and len(old) < _SIZE_LIMIT:
                new = _with_section(old, lines)
                if new != old:
                    os.pwrite(file.fileno(), new, 0)


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW)


def _with_section(text: bytes, lines: bytes) -> bytes:
    found = _SECTION.search(text)
    if not found:
        if not lines:
            return text
        return text + b"\n" + _BEGIN + lines + _END
    room = len(found[0]) - len(_BEGIN) - len(lines) - len(_END)
    padding = b"\n" * max(room, 0)
    return text[: found.start()] + _BEGIN + lines + padding + _END + text[found.end() :]
