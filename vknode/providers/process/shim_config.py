"""What a shim is told to run."""

import os
import platform
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vknode.contract.pod import Container, Mount, Pod
from vknode.contract.state import PermanentError, RetryLater
from vknode.providers.process.identity import Identity, security_context
from vknode.providers.process.sandbox import sandbox_arguments

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_WORK = "/vknode-work"
_HOSTNAME_LIMIT = 64


def make_shim_config(
    pod: Pod, container: Container, work: Path, bubblewrap: str | None, identity: Identity | None
) -> dict[str, Any]:
    """`work` is made as the container's home. This blocks."""
    spec = container.manifest
    non_root = security_context(pod.manifest, spec).get("runAsNonRoot")
    if non_root and not (identity.uid if identity else os.geteuid()):
        message = "it has runAsNonRoot, but would run as root: set runAsUser"
        raise RetryLater(message, reason="CreateContainerConfigError")
    hostname = pod.hostname or platform.node()
    if len(hostname) > _HOSTNAME_LIMIT:
        message = f"the host name {hostname} is longer than {_HOSTNAME_LIMIT} characters"
        raise RetryLater(message, reason="FailedCreatePodSandBox")
    work.mkdir(parents=True, exist_ok=True)
    become, sandbox, home = [], [], _WORK if bubblewrap else str(work)
    if identity:
        os.chown(work, identity.uid, identity.gid)
        groups = ",".join(map(str, sorted(identity.groups)))
        options = [f"--reuid={identity.uid}", f"--regid={identity.gid}", f"--groups={groups}"]
        become = [str(shutil.which("setpriv")), *options, "--"]
    cwd = spec.get("workingDir") or home
    if bubblewrap:
        mounts = [Mount(volume="", path=_WORK, local_path=work), *container.mounts]
        read_only = spec.get("securityContext", {}).get("readOnlyRootFilesystem", False)
        files = sandbox_arguments(
            mounts, cwd, work.parent, read_only=read_only, recursive=_recursively_read_only(spec)
        )
        name = ["--unshare-uts", "--hostname", pod.hostname] if pod.hostname else []
        sandbox = [bubblewrap, *name, *files]
        _check_command(container)
    return {
        "command": [*container.command, *container.args] or ["sh"],  # for `kubectl debug`
        "env": {"PATH": _PATH, "HOME": home, "HOSTNAME": hostname, **container.env},
        "cwd": "/" if bubblewrap else cwd,
        "sandbox": sandbox,
        "setsid": shutil.which("setsid"),
        "become": become,
        "uid": identity and identity.uid,
        "tty": spec.get("tty", False),
        "stdin": spec.get("stdin", False),
        "stdin_once": spec.get("stdinOnce", False),
    }


def _check_command(container: Container) -> None:
    """bubblewrap would report a missing program only after the container has counted as started."""
    program = Path(os.path.normpath(container.command[0] if container.command else ""))
    in_volume = any(program.is_relative_to(mount.path) for mount in container.mounts)
    if program.is_absolute() and not (in_volume or os.path.lexists(program)):
        raise PermanentError(f"{program}: No such file or directory")


def _recursively_read_only(container: Mapping[str, Any]) -> set[str]:
    mounts = container.get("volumeMounts", ())
    return {m["mountPath"] for m in mounts if m.get("recursiveReadOnly", "Disabled") != "Disabled"}
