"""The calls that the agent makes to its helper on the login node. This does no I/O.

Each request and each answer is a line of JSON. Answers may come in any order.

    agent   {"id": N, "call": NAME, "with": {…}}
    helper  {"id": N, "result": …} or {"id": N, "error": TEXT, "kind": CLASS}

The agent calls the methods of `LoginCalls`, which `link.py` carries to the login node. There,
`login/main.py` fills in `CallHandlers`. Each line travels in a frame of `frames.py`.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypeAlias, TypedDict, cast

from vknode.providers.slurm.formats.pod_file import StagedImage, StagedPod

LogPosition: TypeAlias = list[int]
"""This is the number of one of a log's files, and an offset in that file."""


class CallError(Exception):
    """The helper got a call, and its handler raised an exception with this message."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind

    def was(self, error_class: type[Exception]) -> bool:
        """Say whether the handler raised exactly this class, and not a subclass of it."""
        return self.kind == error_class.__name__


class PartitionRules(TypedDict, total=False):
    """These are the limits and defaults that a partition gives its jobs."""

    max_time: str
    memory_per_cpu: int
    """A job that asks for no memory gets so many mebibytes for each CPU."""
    memory_per_node: int
    """A job that asks for no memory gets so many mebibytes in all."""


class PartitionSurvey(TypedDict):
    """This is what Slurm says about its partitions."""

    capacity: Mapping[str, int]
    """The wanted partitions have so many `cpus`, `mebibytes` and GPUs, by resource name."""
    rules: Mapping[str, PartitionRules]
    """Every partition has an entry here. The default one also has the empty name."""


class SiteSurvey(PartitionSurvey):
    """This is all that the agent needs to know about a site to describe its node."""

    disk: int
    """The work directory's file system has so many bytes."""
    machine: str
    """The login node has this architecture."""


class PolledJob(TypedDict):
    """This is what Slurm and a job's directory say about one job."""

    id: str
    """It is empty if no job was submitted, and also if the helper must look once more."""
    state: str
    """It is Slurm's word, or empty if Slurm knows no such job. With no `id`, any word here means
    that the helper must look once more."""
    node: str
    reason: str
    """Slurm gives this reason why the job is pending."""
    live: bool
    runner: dict[str, Any] | None
    """It is the content of `state.json`."""
    stopped: NotRequired[bool]
    """The agent has asked the job to stop. Only a job that has ended has this and `output`."""
    output: NotRequired[str]
    """This is the end of what the runner itself has printed."""


class ImageQuery(TypedDict):
    """This says which image a container needs."""

    source: str
    """It is a path at the site, or a URL for `apptainer pull`."""
    logins: Sequence[Sequence[str]]
    """These pairs of user name and password are tried in turn."""
    max_age: float | None
    """The registry must have been asked within so many seconds, unless this is None."""


class LogBlock(TypedDict):
    """This is a part of a container's log."""

    pieces: list[tuple[str, str]]
    """Each has a time in ISO format, and data in base64."""
    position: LogPosition
    """The next block begins here."""
    end: LogPosition
    """The log ends here for now."""
    over: bool
    """The container had ended before this block was read."""


class LoginCalls:
    """The agent calls its helper through these methods. Each raises CallError or LinkError."""

    def __init__(self, call: Callable[..., Awaitable[Any]]) -> None:
        self._call = call

    async def check(self, *, apptainer: bool) -> None:
        """Fail unless the login node has Slurm's commands and, if it is needed, Apptainer."""
        await self._call("check", apptainer=apptainer)

    async def why_no_pod_network(self) -> str | None:
        """Make a pod's network on the login node. Return what that host lacks for it, or None."""
        return cast(str | None, await self._call("why_no_pod_network"))

    async def survey(self, wanted: Sequence[str]) -> SiteSurvey:
        """Describe the site, with the capacity of the wanted partitions."""
        return cast(SiteSurvey, await self._call("survey", wanted=wanted))

    async def remove_unused(self, seconds: float) -> None:
        """Remove the images and runners that no job has used for so many seconds."""
        await self._call("remove_unused", seconds=seconds)

    async def find_image(self, query: ImageQuery) -> StagedImage | None:
        """Return an image that is already at the site, or None if it must be pulled."""
        return cast(StagedImage | None, await self._call("find_image", **query))

    async def pull_image(self, query: ImageQuery, patience: float) -> StagedImage | None:
        """Pull an image. Return None if the pull is still going on after `patience` seconds."""
        return cast(StagedImage | None, await self._call("pull_image", **query, patience=patience))

    async def find_log(self, key: str, container: str, *, previous: bool) -> str:
        """Return the key of a container's attempt, or "" if there has been no such attempt."""
        return str(await self._call("find_log", key=key, container=container, previous=previous))

    async def start_log(
        self, key: str, attempt: str, tail: int | None, since: float | None
    ) -> LogBlock:
        """Return the first block of an attempt's last lines, or of those since a Unix time."""
        block = await self._call("start_log", key=key, attempt=attempt, tail=tail, since=since)
        return cast(LogBlock, block)

    async def read_log(self, key: str, attempt: str, position: LogPosition) -> LogBlock:
        """Return the block of an attempt's log that begins at a position."""
        block = await self._call("read_log", key=key, attempt=attempt, position=position)
        return cast(LogBlock, block)

    async def submit(self, key: str, staged: StagedPod, options: Sequence[str], script: str) -> str:
        """Submit a job for a pod, unless it has one already, and return the job's id."""
        job_id = await self._call("submit", key=key, staged=staged, options=options, script=script)
        return str(job_id)

    async def update(self, key: str, staged: StagedPod) -> None:
        """Give a job a newer version of its pod."""
        await self._call("update", key=key, staged=staged)

    async def poll(self, ended: Sequence[str]) -> dict[str, PolledJob | None]:
        """Return every job of the node by key. Those in `ended` have None for a description."""
        return cast(dict[str, PolledJob | None], await self._call("poll", ended=ended))

    async def stop(self, key: str, *, grace: float | None, overdue: bool, listed: bool) -> None:
        """Ask a job's runner to stop its pod. A `grace` of None leaves an earlier request as it is.

        If the job is `overdue`, or has not started, Slurm cancels it. `listed` says whether the
        agent has seen the job in a poll.
        """
        await self._call("stop", key=key, grace=grace, overdue=overdue, listed=listed)

    async def release(self, key: str) -> None:
        """Remove the Secrets and processes that an ended job has left. Its logs stay."""
        await self._call("release", key=key)

    async def remove(self, key: str) -> None:
        """Remove a job's directory."""
        await self._call("remove", key=key)


@dataclass(frozen=True, kw_only=True)
class CallHandlers:
    """The helper has a function for each method of `LoginCalls`, and passes arguments by name."""

    check: Callable[..., None]
    why_no_pod_network: Callable[..., str | None]
    survey: Callable[..., SiteSurvey]
    remove_unused: Callable[..., None]
    find_image: Callable[..., StagedImage | None]
    pull_image: Callable[..., StagedImage | None]
    find_log: Callable[..., str]
    start_log: Callable[..., LogBlock]
    read_log: Callable[..., LogBlock]
    submit: Callable[..., str]
    update: Callable[..., None]
    poll: Callable[..., dict[str, PolledJob | None]]
    stop: Callable[..., None]
    release: Callable[..., None]
    remove: Callable[..., None]


class CallAnswer(NamedTuple):
    """This is the helper's answer to the call with this number."""

    number: int
    result: Any
    error: CallError | None


def encode_call(number: int, name: str, arguments: Mapping[str, object]) -> bytes:
    """Return a request as a whole line."""
    return _as_line({"id": number, "call": name, "with": arguments})


def answer_call(request: Mapping[str, Any], handlers: CallHandlers) -> bytes:
    """Carry out a parsed request, and return its answer as a whole line."""
    try:
        handler = getattr(handlers, request["call"])
        outcome = {"result": handler(**request["with"])}
    except Exception as error:
        outcome = {"error": str(error), "kind": type(error).__name__}
    return _as_line({"id": request["id"], **outcome})


def decode_answer(fields: Mapping[str, Any]) -> CallAnswer | None:
    """Return the answer in a parsed line, or None if it is another kind of line."""
    if "id" not in fields:
        return None
    if "error" in fields:
        return CallAnswer(fields["id"], None, CallError(fields["error"], fields["kind"]))
    return CallAnswer(fields["id"], fields["result"], None)


def _as_line(fields: Mapping[str, object]) -> bytes:
    return json.dumps(fields).encode() + b"\n"
