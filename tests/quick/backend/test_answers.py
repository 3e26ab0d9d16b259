"""Checking a provider's answers and the stored checkpoint."""

import json
from datetime import UTC, datetime

import pytest

from vknode import Ended, Gone, RetryLater, Run, Running, Usage, Waiting
from vknode.backend.answers import blocked_by, checked, checked_runs, checked_usage
from vknode.pods.checkpoint import Checkpoint, Stage, read_checkpoint


@pytest.mark.parametrize(
    ("answer", "field", "mended"),
    [
        (Ended(exit_code=2**31, reason="Kept"), "exit_code", Ended(reason="Kept")),
        (Ended(exit_code=False), "exit_code", Ended()),
        (Ended(failure="time limit"), "failure", Ended(failure="ProviderFailure")),
        (Ended(preempted="no"), "preempted", Ended()),
        (Ended(started_at=datetime.min.replace(tzinfo=UTC)), "started_at", Ended()),
        (Running(ready="false"), "ready", Running(ready=False)),
        (Running(handle=17), "handle", Running(handle="17")),
        (Running(restarts=-1), "restarts", Running()),
        (Running(addresses="192.0.2.1"), "addresses", Running()),
        (Running(addresses=["192.0.2.1", "192.0.2.2"]), "addresses", Running()),
        (Running(addresses=["fe80::1%eth0"]), "addresses", Running()),
        (Running(containers=[Running()]), "containers", Running()),
        (Running(containers={"a": Gone()}), "containers['a']", Running()),
        (Waiting(previous=Running()), "previous", Waiting()),
        (Waiting(previous=Ended(exit_code="1")), "previous.exit_code", Waiting(previous=Ended())),
        (
            Running(containers={"a": Ended(finished_at="now")}),
            "containers['a'].finished_at",
            Running(containers={"a": Ended()}),
        ),
        (Gone(message=404), "message", Gone(message="404")),
    ],
)
def test_a_bad_field_is_named_and_the_others_are_kept(answer, field, mended):
    problems = []
    assert checked(answer, problems.append) == mended
    assert [problem.split()[2] for problem in problems] == [field]


def test_what_is_merely_unusual_is_put_into_the_form_that_the_server_stores():
    answer = Waiting(message="a\udcffb", handle=None, addresses=["2001:DB8:0::1", "192.0.2.1"])
    expected = Waiting(message="a?b", addresses=("2001:db8::1", "192.0.2.1"))
    assert checked(answer, pytest.fail) == expected


def test_other_answers_are_checked_too():
    problems = []
    assert list(checked_runs(["key", Run(key=None), Run(key="k")], problems.append)) == [
        Run(key="k")
    ]
    assert not checked_usage(Usage(cpu_seconds=float("nan"), memory_bytes=1), problems.append)
    assert blocked_by(RetryLater(after="soon"), problems.append)[1] is None
    assert len(problems) == 4


@pytest.mark.parametrize(
    ("message", "reason", "bad"),
    [
        ({"attempt": 2, "handle": "h", "ran": "x"}, "Started", "ran"),
        ({"attempt": 2, "handle": "h", "streak": -1, "previous": []}, "New", "previous, streak"),
        ({"attempt": 2, "handle": "h", "not_before": 1e99}, "New", "not_before"),
        ({"attempt": 2, "handle": "h"}, "Begun", "stage"),
    ],
)
def test_a_checkpoint_with_a_bad_field_keeps_the_rest_and_counts_as_possibly_started(
    message, reason, bad
):
    problems, stored = [], {"type": "vknode/Run", "reason": reason, "message": json.dumps(message)}
    checkpoint = read_checkpoint({"status": {"conditions": [stored]}}, problems.append)
    assert checkpoint == Checkpoint(Stage.STARTING, attempt=2, handle="h")
    assert problems == [f"the pod's vknode/Run condition has a bad {bad}"]


@pytest.mark.parametrize("message", ["", "[]", "7", "{", "[" * 30_000], ids=len)
def test_so_does_one_that_cannot_be_read_at_all(message):
    problems, stored = [], {"type": "vknode/Run", "reason": "New", "message": message}
    checkpoint = read_checkpoint({"status": {"conditions": [stored]}}, problems.append)
    assert (checkpoint, len(problems)) == (Checkpoint(Stage.STARTING), 1)
