"""Where a provider keeps state. It belongs to one node of one cluster, and to one agent."""

import fcntl
import json
import os
import threading
from pathlib import Path

from vknode.errors import FatalError

_VERSION = 1


class StateDirectory:
    def __init__(self, path: Path, *, cluster: str, node: str, provider: str) -> None:
        self._path = path.absolute()
        self._record = self._path / "owner.json"
        self._owner = {"version": _VERSION, "cluster": cluster, "node": node, "provider": provider}
        self._lock: int | None = None
        self._claiming = threading.Lock()

    def claim(self) -> Path:
        """Make the directory, again if it is gone, and lock it until `release`.

        Raises FatalError. Safe from any thread.
        """
        with self._claiming:
            if self._lock is None or not self._record.exists():
                self.release()
                self._claim()
        return self._path

    def _claim(self) -> None:
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(self._path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.check()
            self._write_record()
        except BlockingIOError:
            self.release()
            raise self._unusable("another agent is using it") from None
        except OSError as error:
            self.release()
            raise self._unusable(str(error.strerror)) from error
        except FatalError:
            self.release()
            raise

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def check(self) -> None:
        """Raise FatalError if what is there is not ours to use. Changes nothing."""
        try:
            recorded = dict(json.loads(self._record.read_bytes()))
        except FileNotFoundError:
            return
        except (OSError, ValueError, TypeError) as error:
            raise self._unusable(f"{self._record.name} cannot be read ({error})") from error
        if recorded.get("version") != _VERSION:
            raise self._unusable("a later release of vknode wrote it")
        for kind, ours in self._owner.items():
            if recorded.get(kind) != ours:
                raise self._unusable(f"it belongs to another {kind}, {recorded.get(kind)}")

    def _write_record(self) -> None:
        if not self._record.exists():
            with (partial := self._record.with_suffix(".new")).open("w") as file:
                json.dump(self._owner, file)
                file.flush()
                os.fsync(file)
            partial.replace(self._record)

    def _unusable(self, cause: str) -> FatalError:
        return FatalError(f"cannot use the state directory {self._path}: {cause}; see --state-dir")
