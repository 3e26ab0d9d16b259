"""Finding calls that wait on the event loop, even if the test's back end answers them at once."""

import http.client
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_BUILT_IN = (os.system, time.sleep)
_IN_PYTHON = {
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
    """`report` gets the stack of each that is made in this thread."""

    def profile(frame: FrameType, event: str, called: object) -> None:
        if (event == "call" and frame.f_code in _IN_PYTHON) or (
            event == "c_call" and called in _BUILT_IN
        ):
            report("".join(traceback.format_stack(frame, limit=8)))

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(before)
