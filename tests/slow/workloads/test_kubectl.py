"""Real kubectl, through the real API server."""

from tests.shared.kubectl import *  # noqa: F403
from tests.shared.kubectl import check_a_gigabyte_to_a_slow_reader


def test_a_gigabyte_to_a_slow_reader_costs_little_memory_and_no_renewal(host):
    check_a_gigabyte_to_a_slow_reader(host)
