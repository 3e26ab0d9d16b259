"""A few histories of the state machine in `tests.support.model.machine` keep its invariants."""

import pytest

from tests.support.model.world import SingleContainers, WholePods


@pytest.mark.parametrize("histories", [10])
@pytest.mark.parametrize("kind", [WholePods, SingleContainers])
def test_any_history_keeps_the_invariants(explore, kind, histories):
    explore(kind, histories)
