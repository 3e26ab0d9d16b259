"""A container's log, read from the shared file system a block at a time."""

from base64 import b64encode
from contextlib import suppress
from typing import Any

from vknode.contract.access import LogChunk
from vknode.providers.process.logs import split_records
from vknode.providers.process.status import read_status
from vknode.slurm_runner.directory import JobDirectory

_BLOCK = 512 * 1024


def find_log(directory: JobDirectory, container: str, previous: bool) -> str:
    """The key of the attempt that is meant, or nothing if it has not begun."""
    keys = (directory.load("state.json") or {}).get("logs", {}).get(container, ["", ""])
    return str(keys[previous])


def read_log(directory: JobDirectory, attempt: str, position: list[int]) -> dict[str, Any]:
    """`position` and `end` are a file's number and an offset. What was rotated away is skipped."""
    files = directory.path / "processes" / attempt
    status, _ = read_status(files / "status.json")  # first, since the end is recorded last
    numbers = sorted(int(path.suffix[1:]) for path in files.glob("log.*"))
    pieces: list[tuple[int, LogChunk]] = []
    for number in (number for number in numbers if number >= position[0]):
        with suppress(FileNotFoundError), (files / f"log.{number}").open("rb") as file:
            file.seek(position[1] if number == position[0] else 0)
            pieces, rest = split_records(file.read(_BLOCK))
            position = [number, file.tell() - len(rest)]
        if pieces:
            break
    end = position
    with suppress(FileNotFoundError, IndexError):
        end = [numbers[-1], (files / f"log.{numbers[-1]}").stat().st_size]
    return {
        "pieces": [(str(chunk.time), b64encode(chunk.data).decode()) for _, chunk in pieces],
        "position": position,
        "end": end,
        "over": not status or status.exit_code is not None,
    }
