"""A directory that keeps a control plane across runs. This layout is stored, as version 1.

cluster.json    {"version": 1, "port": N, "kubernetes": "1.34"}; no `kubernetes` with --bin-dir
kubeconfig      an administrator's, which never changes
NAME.crt, .key  for `ca`, `etcd`, `front-proxy` and `tokens`
etcd/           what the cluster stores
state/          the agent's state directory
NAME.log        the log of each component, and `audit.log`

Every other file is written anew by each run.
"""

import fcntl
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from vknode.errors import FatalError
from vknode.local.ports import lasting_port

_VERSION = 1
_RECORD = "cluster.json"
_LOCK_ATTEMPTS = 10  # the components of a run that was killed hold the lock a moment longer


@dataclass(frozen=True)
class Record:
    port: int
    kubernetes_version: str | None


class ClusterDirectory:
    """Its methods raise FatalError."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def read(self) -> Record | None:
        """None if it holds no cluster yet. Changes nothing."""
        try:
            fields = json.loads((self.path / _RECORD).read_bytes())
            if fields["version"] != _VERSION:
                raise self._unusable("a later release of vknode wrote it")
            return Record(int(fields["port"]), fields.get("kubernetes"))
        except FileNotFoundError:
            if any(path.stem != Path(_RECORD).stem for path in self.path.glob("*")):
                raise self._unusable("it is not empty, and holds no cluster") from None
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._unusable(f"{_RECORD} cannot be read ({error})") from error

    def lock(self) -> int:
        """Make it if need be, and return a descriptor that keeps others out until it is closed."""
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
                time.sleep(0.1)
        os.close(descriptor)
        raise self._unusable("another `vknode dev` is using it")

    def begin_run(self, kubernetes_version: str | None) -> int:
        """Record the version, and return the API server's port. The lock must be held."""
        port = record.port if (record := self.read()) else lasting_port()
        fields = {"version": _VERSION, "port": port, "kubernetes": kubernetes_version}
        try:
            self.path.chmod(0o700)
            partial = (self.path / _RECORD).with_suffix(".new")
            partial.write_text(json.dumps({key: value for key, value in fields.items() if value}))
            partial.replace(self.path / _RECORD)
        except OSError as error:
            raise self._unusable(str(error.strerror)) from error
        return port

    def _unusable(self, cause: str) -> FatalError:
        return FatalError(f"cannot use --cluster-dir {self.path}: {cause}")
