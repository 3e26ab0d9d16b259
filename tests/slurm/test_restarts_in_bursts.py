import signal

from tests.shared.restarts_in_bursts import every_pod_runs_once


def test_every_pod_runs_exactly_once_through_restarts_of_the_agent(remote):
    every_pod_runs_once(remote, signal.SIGTERM)
