"""A container's log, read from the shared file system a block at a time. This blocks.

The container's shim writes `log.0`, `log.1` and so on, and removes the oldest. The agent keeps the
position between blocks, in its `sessions.py`, so nothing is remembered here.
"""

from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vknode.contract.access import LogChunk
from vknode.host.logs import find_start, split_records
from vknode.host.status import read_status
from vknode.providers.slurm.formats.calls import LogBlock, LogPosition
from vknode.providers.slurm.formats.state_file import RunnerReport
from vknode.providers.slurm.site.directory import JobDirectory, SiteDirectory

_BLOCK_SIZE = 512 * 1024


def find_log(directory: JobDirectory, container: str, previous: bool) -> str:
    """Return the key of a container's current or previous attempt, or "" if it has none."""
    report = RunnerReport(directory.load("state.json"))
    return report.log_key(container, previous=previous)


def start_log(
    directory: JobDirectory, attempt: str, tail: int | None, since: float | None
) -> LogBlock:
    """Return the first block of an attempt's last lines, or of those since a Unix time."""
    start = find_start(_files_of(directory, attempt), tail, since)
    block = read_log(directory, attempt, [start.number, start.offset])
    if start.first:
        _, chunk = start.first
        block["pieces"] = [_encoded(chunk), *block["pieces"]]
    return block


def read_log(directory: JobDirectory, attempt: str, position: LogPosition) -> LogBlock:
    """Return the next block of an attempt's log. What has been rotated away is skipped."""
    files = _files_of(directory, attempt)
    status, _ = read_status(files / "status.json")  # first, since the end is recorded last
    numbers = sorted(int(path.suffix[1:]) for path in files.glob("log.*"))
    chunks, position = _next_chunks(files, numbers, position)
    return {
        "pieces": [_encoded(chunk) for chunk in chunks],
        "position": position,
        "end": _end_of_log(files, numbers) or position,
        "over": not status or status.exit_code is not None,
    }


def _files_of(directory: JobDirectory, attempt: str) -> Path:
    files = directory.path / "processes" / attempt
    for level in (directory.path, files.parent, files):
        SiteDirectory(level).names()  # so that an NFS client believes none of them missing
    return files


def _encoded(chunk: LogChunk) -> tuple[str, str]:
    return str(chunk.time), b64encode(chunk.data).decode()


def _next_chunks(
    files: Path, numbers: Sequence[int], position: LogPosition
) -> tuple[list[LogChunk], LogPosition]:
    """Return whole records from the first file that has any left, and the position after them."""
    first_number, first_offset = position
    for number in numbers:
        if number < first_number:
            continue
        offset = first_offset if number == first_number else 0
        try:
            with (files / f"log.{number}").open("rb") as file:
                file.seek(offset)
                data = file.read(_BLOCK_SIZE)
        except FileNotFoundError:
            continue
        records, rest = split_records(data)
        position = [number, offset + len(data) - len(rest)]
        if records:
            return [chunk for _, chunk in records], position
    return [], position


def _end_of_log(files: Path, numbers: Sequence[int]) -> LogPosition | None:
    if numbers:
        with suppress(FileNotFoundError):
            newest = numbers[-1]
            return [newest, (files / f"log.{newest}").stat().st_size]
    return None
