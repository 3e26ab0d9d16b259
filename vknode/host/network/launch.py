"""Starting a gateway, and finding out in words why this host cannot have one. This blocks."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vknode.host.container import PYTHON_FLAGS, variables_for_python
from vknode.host.network.protocol import MOST_CONNECTIONS, VERSION, encode_line
from vknode.host.shim.network import short_address

_PROGRAM = Path(__file__).with_name("main.py")
_TUN = "/dev/net/tun"
_ADMINISTRATORS_PATH = "/usr/sbin:/sbin"  # an ordinary user's PATH often lacks these
# These are in seconds.
_START_TIMEOUT = 60
_STOP_TIMEOUT = 10


def why_no_pod_network(tools: Sequence[Path] = ()) -> str | None:
    """Make a pod's network and end it again. Return what this host lacks for it, or None.

    The answer names the cause and the way out. `tools` are searched for programs before the PATH.
    """
    # The state directory's disk may be full, and the answer must not depend on that.
    room = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    try:
        with tempfile.TemporaryDirectory(prefix="vknode-", dir=room) as directory:
            path = Path(directory, "gateway")
            launch_gateway(path, tools)
            stop_gateway(path)
    except OSError as error:
        return str(error)
    return None


def launch_gateway(path: Path, tools: Sequence[Path] = ()) -> None:
    """Start a gateway with its socket at this path, and return once its network works.

    The socket listens before the gateway starts, so a starting gateway counts as alive. Raises
    OSError with the cause and the way out.
    """
    programs = _find_programs(tools)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    has_had_one = path.exists()
    path.unlink(missing_ok=True)
    try:
        _start(path, programs)
    except OSError:
        path.unlink(missing_ok=True)  # at which a gateway that is only slow ends
        if has_had_one:
            path.touch(0o600)  # a file here records that the pod has begun in its own network
        raise


def _start(path: Path, programs: Sequence[str]) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        os.fchmod(listener.fileno(), 0o600)  # `bind` gives the file this mode
        with short_address(path) as address:
            listener.bind(address)
        listener.listen(2 * MOST_CONNECTIONS)
        arguments = [str(listener.fileno()), str(path.absolute()), *programs]
        try:
            done = subprocess.run(
                [sys.executable, *PYTHON_FLAGS, str(_PROGRAM), *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                env=variables_for_python(),
                pass_fds=[listener.fileno()],
                start_new_session=True,
                timeout=_START_TIMEOUT,
                check=False,
            )
        except subprocess.TimeoutExpired as error:
            raise OSError(f"the gateway has not started within {_START_TIMEOUT}s") from error
    complaint = done.stderr.decode(errors="replace").strip()
    if complaint or done.returncode:
        _, _, last_line = complaint.rpartition("\n")
        raise OSError(last_line or f"the gateway has exited with {done.returncode}")


def stop_gateway(path: Path) -> None:
    """End the gateway with its socket at this path, if there is one, and wait for that."""
    try:
        with socket.socket(socket.AF_UNIX) as peer, short_address(path) as address:
            peer.settimeout(_STOP_TIMEOUT)
            peer.connect(address)
            peer.sendall(encode_line(version=VERSION, stop=True))
            peer.recv(1)
    except (FileNotFoundError, ConnectionError):
        return
    except (TimeoutError, BlockingIOError):
        path.unlink(missing_ok=True)  # it is stuck, and ends by itself if it ever goes on


def _find_programs(tools: Sequence[Path]) -> list[str]:
    """Return the paths of pasta and `ip`. Raises OSError with all that is plainly missing."""
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    search_path = os.pathsep.join([*map(str, tools), *os.get_exec_path(), _ADMINISTRATORS_PATH])
    found = []
    lacks = []
    for name, package in (("pasta", "passt"), ("ip", "iproute2")):
        program = shutil.which(name, path=search_path)
        if program:
            found.append(str(Path(program).absolute()))
        else:
            lacks.append(f"{name} is not on the PATH: install the package {package}")
    try:
        os.close(os.open(_TUN, os.O_RDWR))
    except OSError as error:
        lacks.append(
            f"{_TUN} cannot be opened ({error.strerror}): load the kernel's module tun, and give"
            " the device the mode 666"
        )
    if lacks:
        raise OSError("; ".join(lacks))
    return found
