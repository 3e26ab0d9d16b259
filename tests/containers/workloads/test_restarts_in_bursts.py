"""The agent is stopped in the middle of a burst of pods, again and again."""

import signal

import pytest

from tests.shared.restarts_in_bursts import every_pod_runs_once


@pytest.mark.parametrize("host", ["dockerd"], indirect=True)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
def test_every_pod_runs_exactly_once(host, number):
    every_pod_runs_once(host, number)
