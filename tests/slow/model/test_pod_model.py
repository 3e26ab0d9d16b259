"""Many histories of `tests.support.model.machine` keep its invariants, and it finds faults."""

import os

import pytest
from hypothesis import Phase

from tests.support.model.world import SingleContainers, WholePods
from vknode.concurrency.tenure import Tenure
from vknode.pods import lifecycle
from vknode.pods.controller import PodController

HISTORIES = int(os.environ.get("HISTORIES", "60"))


@pytest.mark.parametrize("histories", [HISTORIES])
@pytest.mark.parametrize("kind", [WholePods, SingleContainers])
def test_any_history_keeps_the_invariants(explore, kind, histories):
    explore(kind, histories)


async def _at_once(self):
    pass


@pytest.mark.parametrize(
    ("target", "broken", "finding"),
    [
        ((PodController, "drain"), _at_once, "failed without having run"),
        ((Tenure, "is_overdue"), False, "the paused agent went on"),
        ((lifecycle, "doubt_after_start"), lambda *_: 0, "two live runs"),
    ],
    ids=["no drain", "no tenure", "no doubt"],
)
def test_the_model_finds_a_safeguard_that_is_taken_out(
    explore, monkeypatch, target, broken, finding
):
    monkeypatch.setattr(*target, broken)
    with pytest.raises(AssertionError) as caught:
        explore(WholePods, 500, phases=[Phase.generate], report_multiple_bugs=False)
    errors = caught.value, caught.value.__context__  # the final checks may fail too
    assert finding in " ".join(map(str, errors))
