"""A directory that keeps a control plane across runs. This layout is stored, as version 1.

cluster.json    {"version": 1, "port": N, "kubernetes": "1.34"}; no `kubernetes` with --bin-dir
kubeconfig      an administrator's, which never changes
NAME.crt, .key  for `ca`, `etcd`, `front-proxy` and `tokens`
etcd/           what the cluster stores
state/          the agent's state directory
volumes/        the files of the claims that real pods have mounted
nodes.json      the nodes of the last run, as `dev/kept_nodes.py` says; it may be missing
NAME.log        the log of each component, `audit.log`, and `vknode.log` after --detach
NAME.log.1      what a component's log held before it last reached its limit

Every other file is written anew by each run. This module looks after `cluster.json`, and after the
lock that keeps a second run out. `plane.py` fills in the rest.
"""

import fcntl
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from vknode.dev.control_plane.ports import lasting_port
from vknode.errors import FatalError
from vknode.system.files import PARTIAL_PREFIX, write_atomically

_VERSION = 1
_CLUSTER_FILE = "cluster.json"
# The components of a run that was killed hold the lock a moment longer.
_LOCK_ATTEMPTS = 10
_LOCK_RETRY_DELAY = 0.1


@dataclass(frozen=True)
class KeptCluster:
    """This is what `cluster.json` says about the cluster in a directory."""

    port: int
    """The API server keeps this port, so that the kubeconfig stays valid."""
    kubernetes_version: str | None
    """This is None if the last run took its programs from `--bin-dir`."""


class ClusterDirectory:
    """This is a `--cluster-dir`. Each method raises FatalError if it cannot be used."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))  # noqa: PTH100 (a volume's path may have no `..`)

    def read(self) -> KeptCluster | None:
        """Return what is known of the cluster, or None if there is none yet. Nothing is changed."""
        try:
            fields = json.loads((self.path / _CLUSTER_FILE).read_bytes())
            if fields["version"] != _VERSION:
                raise self._unusable("a later release of vknode wrote it")
            return KeptCluster(int(fields["port"]), fields.get("kubernetes"))
        except FileNotFoundError:
            if not all(map(_is_from_a_first_write, self.path.glob("*"))):
                raise self._unusable("it is not empty, and holds no cluster") from None
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._unusable(f"{_CLUSTER_FILE} cannot be read ({error})") from error

    def lock(self) -> int:
        """Make the directory if need be, and lock it until the returned descriptor is closed."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise self._unusable(str(error.strerror)) from error
        for _ in range(_LOCK_ATTEMPTS):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return descriptor
            except BlockingIOError:
                time.sleep(_LOCK_RETRY_DELAY)
        os.close(descriptor)
        raise self._unusable("another `vknode dev` is using it")

    def begin_run(self, kubernetes_version: str | None) -> int:
        """Record the version, and return the API server's port. The lock must be held."""
        earlier = self.read()
        port = earlier.port if earlier else lasting_port()
        fields: dict[str, object] = {"version": _VERSION, "port": port}
        if kubernetes_version:
            fields["kubernetes"] = kubernetes_version
        try:
            self.path.chmod(0o700)
            write_atomically(self.path / _CLUSTER_FILE, json.dumps(fields).encode())
        except OSError as error:
            raise self._unusable(str(error.strerror)) from error
        return port

    def _unusable(self, cause: str) -> FatalError:
        return FatalError(f"cannot use --cluster-dir {self.path}: {cause}")


def _is_from_a_first_write(path: Path) -> bool:
    """Say whether a file may come from a run that is writing its `cluster.json`, or died at that.

    Such a file must not make the directory count as somebody else's. Release 0.2.0 names it
    `cluster.new`.
    """
    return path.name.startswith(PARTIAL_PREFIX) or path.stem == Path(_CLUSTER_FILE).stem
