"""Real kubectl, through the real API server."""

import pytest

from tests.shared.kubectl import *  # noqa: F403
from tests.shared.kubectl import check_a_gigabyte_to_a_slow_reader


# podman takes twice as long, through the same code.
@pytest.mark.parametrize("host", ["dockerd"], indirect=True)
def test_a_gigabyte_to_a_slow_reader_costs_little_memory_and_no_renewal(host):
    check_a_gigabyte_to_a_slow_reader(host)
