"""What Slurm and the runner say about a job, as a state."""

import pytest

from vknode import Ended, Gone, Running
from vknode.providers.slurm.formats.state_file import encode_state
from vknode.providers.slurm.states import state_of

SUCCESS = Ended(containers={"main": Ended(exit_code=0)})
RUNNING = Running(containers={"main": Running()})


def job(state, report=None, *, interrupted=False, **fields):
    runner = report and {"state": encode_state(report), "interrupted": interrupted}
    known = {"id": "7", "state": state, "reason": "", "live": False, "runner": runner}
    return known | {"stopped": False, "output": ""} | fields


@pytest.mark.parametrize("report", [None, RUNNING, SUCCESS], ids=["none", "running", "exit 0"])
@pytest.mark.parametrize(
    ("state", "failure"),
    [
        ("TIMEOUT", "TimeLimit"),
        ("DEADLINE", "TimeLimit"),
        ("OUT_OF_MEMORY", "OutOfMemory"),
        ("PREEMPTED", "Preempted"),
        ("NODE_FAIL", "NodeFailure"),
        ("BOOT_FAIL", "NodeFailure"),
        ("CANCELLED", "Cancelled"),
    ],
)
def test_slurms_verdict_counts_whatever_the_containers_did(state, failure, report):
    assert state_of(job(state, report)).failure == failure


@pytest.mark.parametrize(
    ("given", "failure"),
    [
        (job("COMPLETED", SUCCESS), ""),
        (job("", SUCCESS), ""),
        (job("CANCELLED", SUCCESS, stopped=True), ""),
        (job("TIMEOUT", SUCCESS, stopped=True), "TimeLimit"),
        (job("", SUCCESS, interrupted=True), "Interrupted"),
        (job("COMPLETED"), "RunnerFailed"),
        (job("FAILED", RUNNING), "RunnerFailed"),
        (job("", RUNNING), "JobLost"),
        (job("COMPLETED", runner={"state": {"kind": "Ended"}}), "RunnerFailed"),
    ],
)
def test_only_a_whole_report_is_a_result(given, failure):
    assert (state_of(given).failure or "") == failure


@pytest.mark.parametrize(
    ("ending", "failure"), [("TIMEOUT", "TimeLimit"), ("PREEMPTED", "Preempted")]
)
def test_a_pod_that_was_stopped_ahead_of_slurm_fails_for_slurms_reason(ending, failure):
    given = job("COMPLETED", SUCCESS)
    given["runner"]["forestalled"] = ending
    assert state_of(given).failure == failure


def test_the_containers_of_a_suspended_job_are_not_ready():
    assert state_of(job("RUNNING", RUNNING, live=True)).containers["main"].ready
    assert not state_of(job("SUSPENDED", RUNNING, live=True)).containers["main"].ready


def test_a_pod_has_not_ended_until_its_job_has():
    assert isinstance(state_of(job("COMPLETING", SUCCESS, live=True)), Running)


def test_a_job_is_gone_only_if_it_was_never_submitted():
    assert isinstance(state_of(job("", id="")), Gone)
    assert state_of(job("UNDECIDED", id="")) is None
