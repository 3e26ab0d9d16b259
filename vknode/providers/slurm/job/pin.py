"""Run Apptainer with the sources of its mounts held in place: `pin.py PINS COMMAND…`.

Another container could replace a checked path by a link before Apptainer mounts it. So this
opens each path, makes sure that no link led there, and binds what it has opened to a private
path in a mount namespace of its own. Apptainer is given only the private paths. PINS is a JSON
list of pairs of the two, which `apptainer.py` makes. This needs only Python itself.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

_CLONE_NEWNS = 0x00020000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000
_FOR_EVER = "3650d"
_FATAL = 255  # Apptainer's own exit code for a container that it cannot start

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    """Raise OSError if this is the result of a call to libc that has failed."""
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, flags: int) -> None:
    result = _libc.mount(os.fsencode(source), os.fsencode(target), None, flags, None)
    _check(result, "`allowedHostPaths` needs mounts in a user namespace")


def _unshare() -> None:
    """Move to a mount namespace of our own. Only root can do so without a user namespace."""
    user = os.geteuid()
    group = os.getegid()
    is_root = user == 0
    flags = _CLONE_NEWNS if is_root else _CLONE_NEWNS | _CLONE_NEWUSER
    _check(_libc.unshare(flags), "`allowedHostPaths` needs user namespaces")
    if not is_root:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("", "/", _MS_REC | _MS_SLAVE)  # our mounts must not show on the host


def _pin(source: str, private: Path) -> None:
    """Bind what is at `source` now to a private path, unless a link leads there."""
    descriptor = os.open(source, os.O_PATH)
    opened = Path("/proc/self/fd", str(descriptor))
    if opened.readlink() != Path(source):
        raise OSError(f"{source} has been replaced by a link")
    if opened.is_dir():
        private.mkdir()
    else:
        private.touch()
    _mount(str(opened), str(private), _MS_BIND | _MS_REC)


def _keep_namespace() -> None:
    """Leave a process behind, which the shim ends with the container.

    Apptainer moves on to another mount namespace. If this one ended then, it could no longer find
    its own directory.
    """
    quiet = subprocess.DEVNULL
    subprocess.Popen(["sleep", _FOR_EVER], stdin=quiet, stdout=quiet, stderr=quiet, env={})


def main(pins: str, *command: str) -> None:
    try:
        _unshare()
        for source, private in json.loads(pins):
            _pin(source, Path(private))
        _keep_namespace()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        os.execv(command[0], command)
    except OSError as error:
        print(f"FATAL: {error}", file=sys.stderr)
        sys.exit(_FATAL)


if __name__ == "__main__":
    main(*sys.argv[1:])
