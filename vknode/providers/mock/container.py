"""A simulated container, which is only a start time and a script.

Nothing runs and no state is stored: the state, the usage and the log are worked out from the time
at which they are asked for. An edit of the pod gives the container a new script. The old ones are
kept, since the CPU time and the log that they have caused must stay.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import lru_cache

from vknode.contract.access import LogChunk, Usage
from vknode.contract.state import Ended, Running, Waiting
from vknode.podspec.images import image_repository
from vknode.providers.mock.script import KILLED, Script

_TERMINATED = 143
"""This is the exit code of a process that SIGTERM has ended."""


@dataclass(slots=True)
class SimulatedContainer:
    """This is one attempt at a container. It has no clock, so its methods are told the time."""

    name: str
    image: str
    script: Script
    begins: datetime
    edits: tuple[tuple[datetime, Script], ...] = ()
    """These are its earlier scripts, each with the time at which it was replaced."""
    stopped: Ended | None = None
    """This is the end that `stop` has given it, which may lie ahead."""
    handle: str = ""
    limits: Mapping[str, float] = field(default_factory=dict)

    def state(self, now: datetime) -> Waiting | Running | Ended:
        end = self._end()
        if end and end.finished_at and end.finished_at <= now:
            began = self.begins if self.begins <= end.finished_at else None
            return replace(
                end, started_at=began, handle=self.handle, image_id=_image_id(self.image)
            )
        if now < self.begins:
            return Waiting()
        return Running(started_at=self.begins, handle=self.handle, image_id=_image_id(self.image))

    def changes_at(self) -> tuple[datetime, ...]:
        """Return the times at which the state changes, whether they are past or ahead."""
        end = self._end()
        if end and end.finished_at:
            return self.begins, end.finished_at
        return (self.begins,)

    def edit(self, script: Script, now: datetime) -> None:
        """Follow another script from now on. Its delay counts if the container has yet to begin."""
        if now < self.begins:
            shift = timedelta(seconds=script.delay - self.script.delay)
            self.begins = max(now, self.begins + shift)
        else:
            self.edits = (*self.edits, (now, self.script))
        self.script = script

    def stop(self, grace: float, now: datetime) -> None:
        """End the container after its stop delay, or kill it at once if there is no grace."""
        delay = self.script.stop_delay if now >= self.begins else 0
        if delay and not grace:
            self.stopped = Ended(exit_code=KILLED, finished_at=now)
        elif not self.stopped:
            # A server shuts down cleanly, but a task that is cut short has not succeeded.
            code = 0 if self.script.duration == math.inf else _TERMINATED
            self.stopped = Ended(exit_code=code, finished_at=now + timedelta(seconds=delay))

    def usage(self, now: datetime) -> Usage:
        cpu_seconds = sum(
            script.cores * max(0, (ended - began).total_seconds())
            for began, ended, script in self._periods(now)
        )
        return Usage(
            cpu_seconds=cpu_seconds, cpu_cores=self.script.cores, memory_bytes=self.script.memory
        )

    def log(self, now: datetime) -> Iterator[LogChunk]:
        """Yield each text that the container was told to log, with the time when it was told.

        A container that was told none logs its start and its end.
        """
        previous = None
        for began, _, script in self._periods(now):
            if script.log is None:
                text = f"mock: {self.name} has started"
                is_news = previous is None
            else:
                text = script.log
                is_news = text != previous
            if is_news:
                for line in text.splitlines():
                    yield LogChunk(data=f"{line}\n".encode(), time=began)
            previous = text
        if self.script.log is None:
            state = self.state(now)
            if isinstance(state, Ended):
                line = f"mock: {self.name} has exited with {state.exit_code}\n"
                yield LogChunk(data=line.encode(), time=state.finished_at)

    def _periods(self, now: datetime) -> Iterator[tuple[datetime, datetime, Script]]:
        """Yield from when and until when each script has applied, and the script."""
        began = self.begins
        for ended, script in (*self.edits, (now, self.script)):
            yield began, ended, script
            began = ended

    def _end(self) -> Ended | None:
        """Return the end that comes first, by the script or by `stop`, or None if none is due."""
        script = self.script
        if script.duration == math.inf:
            return self.stopped
        finished_at = self.begins + timedelta(seconds=script.duration)
        if self.edits:  # an edit cannot move the end into the past
            edited_at, _ = self.edits[-1]
            finished_at = max(finished_at, edited_at)
        if self.stopped and self.stopped.finished_at and self.stopped.finished_at < finished_at:
            return self.stopped
        return Ended(exit_code=script.exit_code, reason=script.reason, finished_at=finished_at)


@lru_cache(maxsize=1024)
def _image_id(image: str) -> str:
    """Return an id in a kubelet's form. Unless the name has a digest, one is made up from it."""
    digest = image.partition("@")[2]
    if not digest:
        digest = f"sha256:{hashlib.sha256(image.encode()).hexdigest()}"
    try:
        return f"{image_repository(image)}@{digest}"
    except ValueError:
        return digest
