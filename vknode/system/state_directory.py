"""Where a provider keeps state. It belongs to one node of one cluster, and to one agent at a time.

`owner.json` in it names the cluster, the node and the provider, so that no agent takes another's
containers for strays of its own. A lock on the directory keeps a second agent out. A provider
reaches the directory as `Context.state_dir`, which claims it on first use.
"""

import fcntl
import json
import os
import threading
from pathlib import Path

from vknode.errors import FatalError
from vknode.system.files import write_atomically

_VERSION = 1
"""This is the version of all that is stored in the directory, and not only of `owner.json`."""


class StateDirectory:
    """This is one agent's hold on a state directory. Nothing is made or locked before `claim`."""

    def __init__(self, path: Path, *, cluster: str, node: str, provider: str) -> None:
        self._path = path.absolute()
        self._owner_file = self._path / "owner.json"
        self._owner = {"version": _VERSION, "cluster": cluster, "node": node, "provider": provider}
        self._locked_descriptor: int | None = None
        self._claiming = threading.Lock()

    def claim(self) -> Path:
        """Make the directory, again if it is gone, lock it until `release`, and return its path.

        Raises FatalError if it cannot be used. Any thread may call this.
        """
        with self._claiming:
            is_held = self._locked_descriptor is not None and self._owner_file.exists()
            if not is_held:
                self.release()
                self._claim_afresh()
        return self._path

    def release(self) -> None:
        """Give up the lock, if it is held."""
        if self._locked_descriptor is not None:
            os.close(self._locked_descriptor)
            self._locked_descriptor = None

    def check(self) -> None:
        """Raise FatalError if what is there is not ours to use. This changes nothing."""
        try:
            recorded = dict(json.loads(self._owner_file.read_bytes()))
        except FileNotFoundError:
            return
        except (OSError, ValueError, TypeError) as error:
            raise self._unusable(f"{self._owner_file.name} cannot be read ({error})") from error
        if recorded.get("version") != _VERSION:
            raise self._unusable("a later release of vknode wrote it")
        for kind, ours in self._owner.items():
            theirs = recorded.get(kind)
            if theirs != ours:
                raise self._unusable(f"it belongs to another {kind}, {theirs}")

    def _claim_afresh(self) -> None:
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._locked_descriptor = os.open(self._path, os.O_RDONLY)
            fcntl.flock(self._locked_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.check()
            self._record_owner()
        except BlockingIOError:
            self.release()
            raise self._unusable("another agent is using it") from None
        except OSError as error:
            self.release()
            raise self._unusable(str(error.strerror)) from error
        except FatalError:
            self.release()
            raise

    def _record_owner(self) -> None:
        if not self._owner_file.exists():
            record = json.dumps(self._owner).encode()
            write_atomically(self._owner_file, record, mode=0o644, sync=True)

    def _unusable(self, cause: str) -> FatalError:
        return FatalError(f"cannot use the state directory {self._path}: {cause}; see --state-dir")
