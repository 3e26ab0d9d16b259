"""The login helper's main loop, which `boot.py` starts. It ends when its standard input does.

Its input and output are the frames of `formats/frames.py`. A call (`formats/calls.py`) gets a
thread of its own, so that a slow one holds up no other. Any other frame goes to a job through
`relay.py`. Most calls are answered by `jobs.py`.
"""

import fcntl
import json
import os
import platform
import shutil
import sys
import threading
from contextlib import suppress
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import cast

from vknode.providers.slurm.formats.calls import CallHandlers, SiteSurvey, answer_call
from vknode.providers.slurm.formats.frames import (
    LARGEST_CALL,
    ByteQueue,
    Frame,
    FrameDecoder,
    FrameKind,
)
from vknode.providers.slurm.login.cleaning import remove_unused
from vknode.providers.slurm.login.images import ConvertedImages
from vknode.providers.slurm.login.jobs import Jobs
from vknode.providers.slurm.login.logs import find_log, read_log, start_log
from vknode.providers.slurm.login.partitions import Partitions
from vknode.providers.slurm.login.relay import JobRelay
from vknode.providers.slurm.site.commands import REQUIRED, Commands
from vknode.providers.slurm.site.engine import ApptainerEngine
from vknode.providers.slurm.site.failures import Failure

_READ_SIZE = 512 * 1024

_writing = threading.Lock()


def main(work_dir: Path, runner: Path, root: Path, cluster: str) -> None:
    """Serve the node whose jobs are in `root`. `runner` is the directory of this very code."""
    root.mkdir(parents=True, exist_ok=True)
    commands = Commands(cluster)
    jobs = Jobs(root, commands, runner)
    images = ConvertedImages(work_dir)
    relay = JobRelay(commands, jobs.directory, _to_agent)
    handlers = CallHandlers(
        check=_check,
        why_no_pod_network=_why_no_pod_network,
        survey=partial(_survey, Partitions(commands), root),
        remove_unused=partial(remove_unused, work_dir, runner),
        find_image=images.find,
        pull_image=images.pull,
        find_log=lambda key, **which: find_log(jobs.directory(key), **which),
        start_log=lambda key, **which: start_log(jobs.directory(key), **which),
        read_log=lambda key, **where: read_log(jobs.directory(key), **where),
        submit=jobs.submit,
        update=jobs.update,
        poll=jobs.poll,
        stop=jobs.stop,
        release=jobs.release,
        remove=jobs.remove,
    )
    try:
        _serve_until_the_end(handlers, relay)
    finally:
        os._exit(0)  # an ordinary exit would wait for the pulls that are under way


def _serve_until_the_end(handlers: CallHandlers, relay: JobRelay) -> None:
    for pipe in (sys.stdin, sys.stdout):
        with suppress(OSError):  # it may be a socket
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _READ_SIZE)
    decoder = FrameDecoder(LARGEST_CALL)
    stdin = cast(BufferedReader, sys.stdin.buffer)  # `boot.py` may have left bytes in its buffer
    for data in iter(partial(stdin.read1, _READ_SIZE), b""):
        for_jobs = []
        for frame in decoder.feed(data):
            if frame.kind is FrameKind.CALL:
                threading.Thread(target=_serve, args=[frame.payload, handlers], daemon=True).start()
            else:
                for_jobs.append(frame)
        relay.take(for_jobs)


def _serve(request: bytes, handlers: CallHandlers) -> None:
    answer = answer_call(json.loads(request), handlers)
    _to_agent([Frame(FrameKind.CALL, 0, answer)])


def _to_agent(frames: list[Frame]) -> None:
    """Write whole frames. Any thread may call this, and waits for its turn."""
    data = ByteQueue()
    for frame in frames:
        data.append_frame(frame)
    with _writing:
        while data.size:
            data.write_with(partial(os.writev, sys.stdout.fileno()))


def _check(apptainer: bool) -> None:
    """Raise Failure unless this host has every program that the helper needs."""
    engine = ApptainerEngine.find() if apptainer else None
    missing = [name for name in REQUIRED if not shutil.which(name)]
    if apptainer and not engine:
        missing.append("apptainer")
    if missing:
        otherwise = ", or set `runtime: none`" if missing == ["apptainer"] else ""
        raise Failure(
            f"{platform.node()} has no {', '.join(missing)} on its PATH after `setup`:"
            f" have a line there load the module that has it{otherwise}"
        )
    if engine:
        engine.run("version")


def _why_no_pod_network() -> str | None:
    from vknode.host.network.launch import why_no_pod_network

    lack = why_no_pod_network()
    return lack and f"on {platform.node()}, {lack}"


def _survey(partitions: Partitions, root: Path, wanted: list[str]) -> SiteSurvey:
    return {
        **partitions.survey(wanted),
        "disk": shutil.disk_usage(root).total,
        "machine": platform.machine(),
    }
