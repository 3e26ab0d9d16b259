"""Finding the calls with which a provider blocks the event loop.

`rig.py` looks for them in two ways. A test's back end may answer at once where a real one would
not, so a profiler reports each call of some functions that are known to wait. Any other call shows
only when it makes the loop late, and the stack then tells whether the provider is to blame.
"""

import http.client
import inspect
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from vknode.contract.provider import Provider
from vknode.contract.runtime import ContainerRuntime

_CONTRACT_CLASSES = {*Provider.__mro__, *ContainerRuntime.__mro__}
_EVENT_LOOP_STEP = "_run_once"  # the method from which asyncio's loop calls everything else
_FRAMES_SHOWN = 8

# A profiler is shown a built-in function itself, but only the code of one written in Python.
_BLOCKING_BUILT_INS = (os.system, time.sleep)
_BLOCKING_CODE = {
    function.__code__
    for function in (
        http.client.HTTPConnection.getresponse,
        socket.create_connection,
        subprocess.call,
        subprocess.Popen.communicate,
    )
}


@contextmanager
def reporting_blocking_calls(report: Callable[[str], None]) -> Iterator[None]:
    """During a block, give `report` the stack of each known blocking call in this thread."""

    def profile(frame: FrameType, event: str, called: object) -> None:
        blocks_in_python = event == "call" and frame.f_code in _BLOCKING_CODE
        blocks_in_c = event == "c_call" and called in _BLOCKING_BUILT_INS
        if blocks_in_python or blocks_in_c:
            lines = traceback.format_stack(frame, limit=_FRAMES_SHOWN)
            report("".join(lines))

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(before)


def has_frame_of(provider: type, stack: traceback.StackSummary) -> bool:
    """Say whether the event loop is running the provider's code, as opposed to ours or none."""
    files = _files_called_by_loop(stack)
    for own_code in _code_of(provider):
        if any(file.is_relative_to(own_code) for file in files):
            return True
    return False


def _files_called_by_loop(stack: traceback.StackSummary) -> list[Path]:
    """Return the file of each frame from the event loop's current step inwards.

    The frames outside it have only started the loop, and may be in the provider's own file.
    """
    steps = [index for index, frame in enumerate(stack) if frame.name == _EVENT_LOOP_STEP]
    innermost = max(steps, default=0)
    return [Path(frame.filename) for frame in stack[innermost:]]


def _code_of(provider: type) -> Iterator[Path]:
    """Yield the package, or else the lone file, of a provider's class and of each of its bases."""
    for cls in provider.__mro__:
        if cls in _CONTRACT_CLASSES:
            continue
        module = inspect.getmodule(cls)
        if not module or not getattr(module, "__file__", None):
            continue
        source = Path(str(module.__file__))
        yield source.parent if module.__package__ else source
