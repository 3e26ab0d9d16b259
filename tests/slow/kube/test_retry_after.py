"""The agent waits for as long as a real API server says."""

import pytest

from tests.shared.throttled_watch import check_a_throttled_watch


@pytest.mark.real_time
@pytest.mark.parametrize("told", [12])
async def test_a_throttled_watch_misses_nothing_on_a_real_server_and_needs_no_list(
    control_plane, space, tmp_path, told
):
    await check_a_throttled_watch(control_plane, space, tmp_path, told)
