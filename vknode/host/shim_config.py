"""What a shim is told to run. The functions that make a config block.

A config goes to the shim as JSON, and `shim/main.py` and `shim/command.py` read it:

    command, env, cwd                         the main command
    tty, stdin, stdin_once                    its streams
    user, capabilities, no_new_privileges     its privileges, from `security_context.py`
    namespaces                                a plan from `sandbox.py` or `host_view.py`, or None

The runtime adds `log_size` and `log_files`, and may add `memory_limit`, `notes_sigterm` and
`network`. It may also add descriptors of its own: `descriptors`, which the main command inherits,
and `echo`, the two that get a copy of its stdout and stderr.
"""

import os
import platform
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vknode.containers.checks import check_hostname, check_non_root
from vknode.contract.pod import Container, Mount, Pod
from vknode.host.host_view import host_view_arguments
from vknode.host.network.protocol import VERSION
from vknode.host.sandbox import Sandboxes, Sharing, recursively_read_only
from vknode.host.security_context import Identity, kept_capabilities, security_context

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_WORK = "/vknode-work"
"""A container that has mounts of its own sees its working directory and home at this path."""
_FILES_OF_NAMES = ("/etc/hosts", "/etc/resolv.conf")


def make_shim_config(
    pod: Pod,
    container: Container,
    work: Path,
    bubblewrap: str | None,
    identity: Identity | None,
    sandbox: tuple[Sandboxes, Sharing] | None = None,
) -> dict[str, Any]:
    """Return the config for a container's shim, and make `work` as the container's home.

    Without `bubblewrap` the container gets no mounts, and without `identity` it runs as the agent.
    Raises RetryLater for a container that a kubelet would not create either.
    """
    spec = container.manifest
    security = security_context(pod.manifest, spec)
    check_non_root(security, str(identity.uid if identity else os.geteuid()))
    hostname = pod.hostname or platform.node()
    check_hostname(hostname)

    work.mkdir(parents=True, exist_ok=True)
    owner = None
    user = None
    if identity:
        os.chown(work, identity.uid, identity.gid)
        owner = (identity.uid, identity.gid)
        user = {"uid": identity.uid, "gid": identity.gid, "groups": sorted(identity.groups)}

    home = _WORK if bubblewrap else str(work)
    cwd = str(Path("/", spec.get("workingDir") or home))
    mounts = [Mount(volume="", path=_WORK, local_path=work), *container.mounts]
    namespaces = None
    if sandbox:
        sandboxes, sharing = sandbox
        namespaces = sandboxes.plan(
            work.parent,
            mounts,
            sharing,
            hostname=pod.hostname,
            owner=owner,
            memory_limit=memory_limit_of(pod, container),
            spec=spec,
        )
    elif bubblewrap:
        namespaces = _plan_host_view(bubblewrap, pod, spec, mounts, cwd, work)

    command = [*container.command, *container.args]
    return {
        "command": command or ["sh"],  # `kubectl debug` may name none, and relies on the image's
        "env": {"PATH": _DEFAULT_PATH, "HOME": home, "HOSTNAME": hostname, **container.env},
        "cwd": cwd,
        "namespaces": namespaces,
        "user": user,
        **_privileges(security, sandboxed=bool(sandbox)),
        "tty": spec.get("tty", False),
        "stdin": spec.get("stdin", False),
        "stdin_once": spec.get("stdinOnce", False),
    }


def make_pause_config(sandboxes: Sandboxes, directory: Path, sharing: Sharing) -> dict[str, Any]:
    """Return the config of a sandbox that only waits for input, which never comes."""
    spec = {"securityContext": {"readOnlyRootFilesystem": True}}
    return {
        "command": ["cat"],
        "env": {"PATH": _DEFAULT_PATH},
        "cwd": "/",
        "namespaces": sandboxes.plan(directory, (), sharing, spec=spec),
        "user": None,
        **_privileges({}, sandboxed=True),
        "tty": False,
        "stdin": True,
        "stdin_once": False,
    }


def network_config(gateway: Path, names: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return a shim's `network`, given the gateway's socket. `shim/network.py` reads it."""
    request = {"version": VERSION, "join": True}
    return {"gateway": str(gateway.absolute()), "request": request, "names": names}


def names_of(pod: Pod, container: Container) -> dict[str, Any]:
    """Return the host name and the files by which a container finds itself and its Services."""
    files = {
        mount.path: str(mount.local_path)
        for mount in container.mounts
        if not mount.volume and mount.path in _FILES_OF_NAMES
    }
    return {"hostname": pod.hostname, "files": files}


def memory_limit_of(pod: Pod, container: Container) -> int:
    """Return the bytes that the container may use, or 0 if it has no limit."""
    return int(container.limits.get("memory") or pod.limits.get("memory") or 0)


def _privileges(security: Mapping[str, Any], *, sandboxed: bool) -> dict[str, Any]:
    """Return the keys of a config that limit what a command may do. Only Linux has the means."""
    if sys.platform != "linux":
        return {"capabilities": None, "no_new_privileges": False}
    kept = kept_capabilities(security, sandboxed=sandboxed)
    may_escalate = security.get("allowPrivilegeEscalation", True)
    # Otherwise a setuid program could bring back the capabilities that were dropped.
    no_new_privileges = kept is not None or not may_escalate
    return {"capabilities": kept, "no_new_privileges": no_new_privileges}


def _plan_host_view(
    bubblewrap: str,
    pod: Pod,
    spec: Mapping[str, Any],
    mounts: Sequence[Mount],
    cwd: str,
    work: Path,
) -> dict[str, Any]:
    """Return the shim's `namespaces` for a container that sees the whole host.

    A missing working directory is never made on the host. The shim makes it if it is in a volume,
    and otherwise `work` is mounted there.
    """
    cwd_is_in_volume = any(Path(cwd).is_relative_to(Path("/", mount.path)) for mount in mounts)
    if not cwd_is_in_volume and not os.path.lexists(cwd):
        mounts = [*mounts, Mount(volume="", path=cwd, local_path=work)]

    arguments = [bubblewrap]
    if pod.hostname:
        arguments += ["--unshare-uts", "--hostname", pod.hostname]
    security = spec.get("securityContext", {})
    arguments += host_view_arguments(
        mounts,
        scratch=work.parent,
        read_only=security.get("readOnlyRootFilesystem", False),
        recursive=recursively_read_only(spec),
    )
    return {"bubblewrap": arguments, "makes_cwd": cwd_is_in_volume}
