"""A simulated container: a start time and a script. Its state follows from the time."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache

from vknode.contract.access import LogChunk, Usage
from vknode.contract.images import image_repository
from vknode.contract.state import Ended, Running, Waiting
from vknode.providers.mock.script import KILLED, Script

_TERMINATED = 143


@dataclass(slots=True)
class SimulatedContainer:
    name: str
    image: str
    script: Script
    begins: datetime
    edits: tuple[tuple[datetime, Script], ...] = ()
    """Each script that it had before, with the time at which that was replaced."""
    stopped: Ended | None = None
    """The end that `stop` has given it, which may lie ahead."""

    def state(self, now: datetime) -> Waiting | Running | Ended:
        if (end := self._end()) and end.finished_at and end.finished_at <= now:
            began = self.begins if self.begins <= end.finished_at else None
            return replace(end, started_at=began, image_id=_image_id(self.image))
        if now < self.begins:
            return Waiting()
        return Running(started_at=self.begins, image_id=_image_id(self.image))

    def changes_at(self) -> tuple[datetime | None, ...]:
        return self.begins, end.finished_at if (end := self._end()) else None

    def edit(self, script: Script, now: datetime) -> None:
        if now < self.begins:
            self.begins = max(
                now, self.begins + timedelta(seconds=script.delay - self.script.delay)
            )
        else:
            self.edits = (*self.edits, (now, self.script))
        self.script = script

    def stop(self, grace: float, now: datetime) -> None:
        """A server shuts down cleanly; a task that is cut short has not succeeded."""
        delay = self.script.stop_delay if now >= self.begins else 0
        code = 0 if self.script.duration == math.inf else _TERMINATED
        if delay and not grace:
            self.stopped = Ended(exit_code=KILLED, finished_at=now)
        elif not self.stopped:
            self.stopped = Ended(exit_code=code, finished_at=now + timedelta(seconds=delay))

    def usage(self, now: datetime) -> Usage:
        periods = self._periods(now)
        return Usage(
            cpu_seconds=sum(s.cores * max(0, (end - at).total_seconds()) for at, end, s in periods),
            cpu_cores=self.script.cores,
            memory_bytes=self.script.memory,
        )

    def log(self, now: datetime) -> Iterator[LogChunk]:
        """Each text that it was given, from when it was given. Without one, its start and end."""
        shown = None
        for at, _, script in self._periods(now):
            text = f"mock: {self.name} has started" if script.log is None else script.log
            if text != shown and (script.log is not None or shown is None):
                yield from (
                    LogChunk(data=f"{line}\n".encode(), time=at) for line in text.splitlines()
                )
            shown = text
        if self.script.log is None and isinstance(end := self.state(now), Ended):
            line = f"mock: {self.name} has exited with {end.exit_code}\n"
            yield LogChunk(data=line.encode(), time=end.finished_at)

    def _periods(self, now: datetime) -> Iterator[tuple[datetime, datetime, Script]]:
        began = self.begins
        for ended, script in (*self.edits, (now, self.script)):
            yield began, ended, script
            began = ended

    def _end(self) -> Ended | None:
        """An edit cannot move it into the past."""
        if (script := self.script).duration == math.inf:
            return self.stopped
        at = self.begins + timedelta(seconds=script.duration)
        at = max(at, self.edits[-1][0]) if self.edits else at
        if self.stopped and self.stopped.finished_at and self.stopped.finished_at < at:
            return self.stopped
        return Ended(exit_code=script.exit_code, reason=script.reason, finished_at=at)


@lru_cache(maxsize=1024)
def _image_id(image: str) -> str:
    digest = image.partition("@")[2] or f"sha256:{hashlib.sha256(image.encode()).hexdigest()}"
    try:
        return f"{image_repository(image)}@{digest}"
    except ValueError:
        return digest
