"""Run a command in an Apptainer container: `enter.py REPORT PID COMMAND…`.

PID is that of the engine's starter. The command gets the namespaces, variables and working
directory of the container's first process. If it cannot be run, this exits with `NOT_RUN`, and
makes the file REPORT to say why. `apptainer.py` is the caller. This needs only Python itself.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

NOT_RUN = 127
_NAMESPACES = ("user", "ipc", "uts", "pid", "mnt")
"""They are entered in this order, since the user namespace gives the right to enter the others."""
_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()
"""A kernel may be built without these lists. Every process on the host must then be read."""
_SHORTEST_PAUSE = 0.005
_PAUSE_PER_CPU_SECOND = 10
"""A pause is so much longer than the look before it, so that waiting takes a tenth of a CPU."""
_MOST_READS = 2000
_KILLED_BY_SIGNAL = 128
"""As in a shell, the exit code of a killed command is this plus the number of the signal."""
# These are the numbers that proc(5) gives to fields of `stat`.
_STATE = 3
_PARENT = 4
_START_OF_CODE = 26
_START_OF_VARIABLES = 50
_END_OF_VARIABLES = 51


def children(starter: str) -> list[Path]:
    """Return the directories in /proc of a process's children."""
    if not _LISTS_CHILDREN:
        return _children_by_scan(starter)
    pids = []
    with suppress(OSError):  # the process has ended
        for thread in Path("/proc", starter, "task").iterdir():
            with suppress(OSError):
                pids += (thread / "children").read_text().split()
    return [Path("/proc", pid) for pid in pids]


def _children_by_scan(starter: str) -> list[Path]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, KeyError):
            if _stat_of(process)[_PARENT].decode() == starter:
                found.append(process)
    return found


def _stat_of(process: Path) -> dict[int, bytes]:
    """Return the fields of `stat` that follow the program's name, by their numbers."""
    after_the_name = (process / "stat").read_bytes().rpartition(b") ")[2]
    return dict(enumerate(after_the_name.split(), start=_STATE))


def first_process(starter: str) -> Path | None:
    """Return the child that has left Apptainer's own program behind, in a new IPC namespace."""
    own = Path("/proc/self/ns/ipc").readlink()
    for process in children(starter):
        with suppress(OSError):
            is_inside = (process / "ns/ipc").readlink() != own
            if is_inside and not (process / "exe").readlink().name.startswith("starter"):
                return process
    return None


def wait_for_first_process(starter: str) -> Path:
    """Wait for the container's first process, or raise OSError once the starter has ended.

    There is no timeout, since the starter may be unpacking a large image. This looks often however
    long that takes, since `shield.py` protects the container only once this has returned.
    """
    while Path("/proc", starter).exists():
        before = time.thread_time()
        process = first_process(starter)
        if process:
            return process
        cost = time.thread_time() - before
        time.sleep(max(_SHORTEST_PAUSE, cost * _PAUSE_PER_CPU_SECOND))
    raise OSError("the container is not running")


def _environment_of(process: Path) -> bytes:
    """Return a process's `environ`. That reads as empty while Linux loads a program, so wait."""
    for _ in range(_MOST_READS):
        environment = (process / "environ").read_bytes()
        if environment or _is_loaded_without_variables(process):
            return environment
        time.sleep(_SHORTEST_PAUSE)
    raise OSError("the container is not running")


def _is_loaded_without_variables(process: Path) -> bool:
    """Say whether a process truly has no variables. Linux sets `startcode` after their place."""
    fields = _stat_of(process)
    is_loaded = fields[_START_OF_CODE] != b"0"
    return is_loaded and fields[_START_OF_VARIABLES] == fields[_END_OF_VARIABLES]


def _variables_of(process: Path) -> dict[bytes, bytes]:
    variables = {}
    for entry in _environment_of(process).split(b"\0"):
        name, _, value = entry.partition(b"=")
        if name:
            variables[name] = value
    return variables


def _enter_namespaces_of(process: Path) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    # All are opened first, since /proc is another one inside the container.
    descriptors = []
    for name in _NAMESPACES:
        theirs = process / "ns" / name
        if theirs.readlink() != Path("/proc/self/ns", name).readlink():
            descriptors.append(os.open(theirs, os.O_RDONLY))
    for descriptor in descriptors:
        if libc.setns(descriptor, 0):
            raise OSError(
                "the container cannot be entered:"
                " export APPTAINER_USERNS=1, or SINGULARITY_USERNS=1, in `setup`"
            )


def _wait_for(child: int) -> int:
    """Return a child's exit code. A Ctrl-C on the terminal is for the child alone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, status = os.waitpid(child, 0)
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        return _KILLED_BY_SIGNAL + abs(code)
    return code


def _become(command: Sequence[str], variables: Mapping[bytes, bytes]) -> None:
    """Replace this process with the command, or raise OSError.

    `os.execvpe` would import a module, and Python's own files are not in the container.
    """
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    program = command[0]
    if "/" in program:
        directories = [""]
    else:
        directories = os.fsdecode(variables.get(b"PATH", b"/usr/bin:/bin")).split(":")
    for directory in directories:
        path = Path(directory, program) if directory else program
        with suppress(FileNotFoundError, NotADirectoryError):
            os.execve(path, list(command), variables)
    raise OSError(f"{program}: executable file not found")


def _run_in_container(starter: str, command: Sequence[str]) -> int:
    process = wait_for_first_process(starter)
    variables = _variables_of(process)
    cwd = (process / "cwd").readlink()
    _enter_namespaces_of(process)
    with suppress(OSError):
        os.chdir(cwd)
    child = os.fork()  # only a child is in the PID namespace
    if child == 0:
        _become(command, variables)  # this never returns
    return _wait_for(child)


def main(report_path: str, starter: str, *command: str) -> int:
    report = Path(report_path)
    outside = os.open(report.parent, os.O_RDONLY)  # no path leads there from the container
    try:
        return _run_in_container(starter, command)
    except OSError as error:
        file = os.open(report.name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=outside)
        os.write(file, str(error).encode(errors="replace"))
        return NOT_RUN


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
