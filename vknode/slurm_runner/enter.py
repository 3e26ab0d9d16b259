"""Run a command in an Apptainer container: `enter.py PID COMMAND…`. It needs only Python itself.

PID is that of `apptainer`. The command gets the namespaces, variables and working directory of the
container's first process.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_NAMESPACES = ("user", "ipc", "uts", "pid", "mnt")
_START_TIMEOUT = 60


def _first_process(starter: str) -> Path:
    """It is the child that has left Apptainer's own program behind, in a new PID namespace."""
    deadline, own = time.monotonic() + _START_TIMEOUT, Path("/proc/self/ns/pid").readlink()
    while Path("/proc", starter).exists() and time.monotonic() < deadline:
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, IndexError):
                parent = (process / "stat").read_bytes().rpartition(b") ")[2].split()[1]
                is_inside = parent.decode() == starter and (process / "ns/pid").readlink() != own
                if is_inside and not (process / "exe").readlink().name.startswith("starter"):
                    return process
        time.sleep(0.05)
    raise OSError("the container is not running")


def main(starter: str, *command: str) -> int:
    process = _first_process(starter)
    entries = (entry.partition(b"=") for entry in (process / "environ").read_bytes().split(b"\0"))
    variables = {name: value for name, _, value in entries if name}
    cwd, libc = (process / "cwd").readlink(), ctypes.CDLL(None, use_errno=True)
    links = (process / "ns" / name for name in _NAMESPACES)
    foreign = [ns for ns in links if ns.readlink() != Path("/proc/self/ns", ns.name).readlink()]
    search = os.fsdecode(variables.get(b"PATH", b"/usr/bin:/bin")).split(":")
    for namespace in [os.open(link, os.O_RDONLY) for link in foreign]:
        if libc.setns(namespace, 0):
            raise OSError("the container cannot be entered: export APPTAINER_USERNS=1 in `setup`")
    with suppress(OSError):
        os.chdir(cwd)
    if child := os.fork():  # only a child is in the PID namespace
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return code if code >= 0 else 128 - code
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    for directory in [""] if "/" in command[0] else search:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.execve(Path(directory, command[0]) if directory else command[0], command, variables)
    raise OSError(f"{command[0]}: executable file not found")


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except OSError as error:
        print(error, file=sys.stderr)
        sys.exit(127)
