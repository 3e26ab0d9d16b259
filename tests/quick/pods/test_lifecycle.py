"""`lifecycle.step` as a table: a state, a situation and some news, and the step that follows."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pytest

from tests.support.space import container
from vknode import Ended, Gone, PermanentError, Provider, RetryLater, Running, Waiting
from vknode.backend.capabilities import capabilities_of
from vknode.backend.rules.events import PodEvent
from vknode.contract.state import Blocked, Held, Lost
from vknode.kube.errors import ApiError, Conflict
from vknode.pods import actions as do
from vknode.pods.actions import Done, Failed, Reported
from vknode.pods.checkpoint import Checkpoint, Stage
from vknode.pods.lifecycle import step
from vknode.pods.resolve.inputs import plain_pod
from vknode.pods.resolve.sources import VolumeNotReady
from vknode.pods.situation import Situation
from vknode.pods.state import (
    Active,
    Finished,
    Pending,
    Queued,
    Recording,
    Removing,
    Restarting,
    Retry,
    Starting,
    StartRetry,
    Stopping,
    Unconfirmed,
)
from vknode.pods.status.pod import PREEMPTING, PodFailure, Rejection
from vknode.system.clock import Now

NOW = Now(100, datetime(2030, 1, 1, tzinfo=UTC))
NEW = Checkpoint()
STARTING = Checkpoint(Stage.STARTING)
STARTED = Checkpoint(Stage.STARTED)
KILL = do.Stop(0)
KILLING = do.Announce(PodEvent("Killing", "Stopping the pod"))


class Plain(Provider):
    start = observe = stop = None


def situation(*, policy="Never", metadata=None, spec=None, status=None, can=None, **facts):
    """Return the situation of a pod on a healthy provider. `can` changes its capabilities."""
    usual_spec = {
        "containers": [container()],
        "restartPolicy": policy,
        "terminationGracePeriodSeconds": 30,
    }
    manifest = {
        "metadata": {"namespace": "ns", "name": "p", "uid": "u"} | (metadata or {}),
        "spec": usual_spec | (spec or {}),
        "status": {"phase": "Pending"} | (status or {}),
    }
    usual_facts = {
        "in_api": True,
        "provider_ready": True,
        "outage": "",
        "busy": False,
        "refresh_at": math.inf,
    }
    capabilities = replace(capabilities_of(Plain(None)), **(can or {}))
    return Situation(manifest=manifest, capabilities=capabilities, **(usual_facts | facts))


def deleted(grace=30, **facts):
    deletion = {"deletionTimestamp": "now", "deletionGracePeriodSeconds": grace}
    return situation(metadata=deletion, **facts)


def with_deadline(seconds, age):
    began = NOW.wall - timedelta(seconds=age)
    return situation(
        spec={"activeDeadlineSeconds": seconds}, status={"startTime": began.isoformat()}
    )


USUAL = situation()
POD = plain_pod(USUAL.manifest)
IDEMPOTENT = situation(can={"idempotent_start": True})
QUEUED = Queued(NEW, StartRetry(), announce_at=101)
RECORDING = Recording(STARTING, StartRetry(), POD)
IN_START = Starting(STARTING, StartRetry(recorded=True), POD, show_at=0)
ACTIVE = Active(STARTED, Running())
STOPPING = Stopping(STARTED, Running(), None, kill_at=120)
FINISHED = Finished(STARTED, Ended(exit_code=0), None, (KILL,))
HELD = Held(reason="Refused", message="no")
REJECTION = Rejection("OutOfcpu", "too big")
FULL = Blocked(reason="ProviderBusy", message="full")
BROKEN = Blocked(reason="ProviderError", message="broken")
LOST = Lost(message="the provider has no trace of it")
FAILURE = Ended(exit_code=1)


class Row(NamedTuple):
    state: object
    situation: Situation
    news: object
    becomes: type
    actions: list
    wake_at: float = math.inf
    fields: dict | None = None
    """The new state must have these."""


def roughly(time):
    """Allow for the jitter of a retry, which is at most 20 ms in this table."""
    return pytest.approx(time, abs=0.021)


ROWS = {
    "a new pod is admitted first": Row(Pending(NEW), USUAL, None, Pending, [do.Admit()]),
    "nothing is admitted before the first poll": Row(
        Pending(NEW), situation(provider_ready=False), None, Pending, []
    ),
    "an outage is shown on a new pod": Row(
        Pending(NEW),
        situation(provider_ready=False, outage="down"),
        None,
        Pending,
        [do.Publish(Held(reason="ProviderNotReady", message="down"))],
    ),
    "a held pod waits and says why": Row(
        Pending(NEW), USUAL, Done(do.Admit(), HELD), Pending, [do.Publish(HELD)]
    ),
    "a rejected pod fails": Row(
        Pending(NEW), USUAL, Done(do.Admit(), REJECTION), Finished, [do.Publish(Lost(), REJECTION)]
    ),
    "an admitted pod asks for a slot": Row(
        Pending(NEW), USUAL, Done(do.Admit()), Queued, [do.TakeSlot()]
    ),
    "a back-off is shown until it ends": Row(
        Pending(Checkpoint(attempt=2, streak=2, not_before=int(NOW.wall.timestamp()) + 7)),
        situation(policy="Always"),
        None,
        Pending,
        [
            do.Publish(
                Blocked(
                    reason="CrashLoopBackOff",
                    message="back-off 10s restarting the pod's containers",
                )
            )
        ],
        wake_at=107,
    ),
    "another agent's start is adopted": Row(
        Pending(NEW),
        situation(status={"conditions": [STARTING.condition("key")]}),
        Done(do.Admit()),
        Unconfirmed,
        [],
    ),
    "a drain takes back a record that created nothing": Row(
        Pending(NEW, StartRetry(recorded=True)),
        situation(draining=True),
        None,
        Pending,
        [do.Record(Waiting())],
    ),
    "a drain admits nothing": Row(Pending(NEW), situation(draining=True), None, Pending, []),
    "a pod that was never started needs no stop": Row(
        Pending(NEW), deleted(), None, Finished, [do.Publish(Lost(message="it was never started"))]
    ),
    "without records of starts any run may exist": Row(
        Pending(NEW),
        deleted(can={"idempotent_start": True}),
        None,
        Stopping,
        [do.Stop(30)],
        wake_at=101.5,
    ),
    "a pod with a slot is resolved": Row(
        QUEUED, USUAL, Done(do.TakeSlot(), True), Queued, [do.Resolve(starting=True)]
    ),
    "a short wait for a slot is not announced": Row(
        QUEUED, USUAL, Done(do.TakeSlot(), False), Queued, [], wake_at=101
    ),
    "a long wait for a slot is announced": Row(
        replace(QUEUED, announce_at=100),
        USUAL,
        Done(do.TakeSlot(), False),
        Queued,
        [do.Announce(PodEvent("Queued", "The provider starts at most 16 pods at a time"))],
        fields={"announce_at": math.inf},
    ),
    "a missing volume frees the slot": Row(
        QUEUED,
        USUAL,
        Failed(do.Resolve(True), VolumeNotReady("no such Secret")),
        Pending,
        [do.Publish(Blocked(reason="FailedMount", message="no such Secret"))],
        wake_at=roughly(100.1),
    ),
    "a start is recorded before it is made": Row(
        QUEUED,
        USUAL,
        Done(do.Resolve(True), POD),
        Recording,
        [do.Record(Waiting())],
        fields={"checkpoint": STARTING},
    ),
    "an idempotent start needs no record": Row(
        QUEUED, IDEMPOTENT, Done(do.Resolve(True), POD), Starting, [do.Start(POD)], wake_at=101.5
    ),
    "a recorded start is made": Row(
        RECORDING, USUAL, Done(do.Record(Waiting())), Starting, [do.Start(POD)]
    ),
    "a record in conflict was not stored": Row(
        RECORDING,
        USUAL,
        Failed(do.Record(Waiting()), Conflict(409, "")),
        Pending,
        [],
        wake_at=roughly(100.1),
        fields={"retry": StartRetry(1, roughly(100.1), recorded=False)},
    ),
    "a record that failed otherwise may have been stored": Row(
        RECORDING,
        USUAL,
        Failed(do.Record(Waiting()), ApiError(500, "")),
        Pending,
        [],
        wake_at=roughly(100.1),
        fields={"retry": StartRetry(1, roughly(100.1), recorded=True)},
    ),
    "a start is not interrupted by a deletion": Row(
        IN_START, deleted(busy=True), None, Starting, [do.Publish(Waiting())]
    ),
    "a run that has started is shown and doubted": Row(
        IN_START,
        USUAL,
        Done(do.Start(POD), Running(handle="7")),
        Active,
        [do.Publish(Running(handle="7"))],
        fields={"doubt_until": 130, "checkpoint": Checkpoint(Stage.STARTED, handle="7")},
    ),
    "a run is not doubted twice": Row(
        IN_START,
        situation(can={"doubts_each_container": True}),
        Done(do.Start(POD), Running()),
        Active,
        [do.Publish(Running())],
        fields={"doubt_until": 0},
    ),
    "a permanent error fails the pod, whatever its policy": Row(
        IN_START,
        situation(policy="Always"),
        Failed(do.Start(POD), PermanentError("bad")),
        Finished,
        [
            do.Publish(
                Lost(exit_code=128, reason="StartError", message="bad"),
                PodFailure("ProviderRejected", "bad"),
            )
        ],
    ),
    "a quick retry keeps the record": Row(
        IN_START,
        USUAL,
        Failed(do.Start(POD), RetryLater("full", after=0.5)),
        Starting,
        [do.Publish(FULL)],
        wake_at=100.5,
        fields={"checkpoint": STARTING},
    ),
    "a slow retry takes the record back": Row(
        IN_START,
        USUAL,
        Failed(do.Start(POD), RetryLater("full", after=9)),
        Pending,
        [do.Publish(FULL)],
        wake_at=109,
        fields={"checkpoint": NEW},
    ),
    "any other error leaves the start unknown": Row(
        IN_START, USUAL, Failed(do.Start(POD), OSError("broken")), Unconfirmed, [do.Publish(BROKEN)]
    ),
    "an unknown start that is found is adopted": Row(
        Unconfirmed(STARTING), USUAL, Reported(Running()), Active, [do.Publish(Running())]
    ),
    "an unknown start is not given up at the first Gone": Row(
        Unconfirmed(STARTING), USUAL, Reported(Gone()), Unconfirmed, [], fields={"gone_since": 100}
    ),
    "an unknown start that stays gone is lost": Row(
        Unconfirmed(STARTING, gone_since=70), USUAL, Reported(Gone()), Finished, [do.Publish(LOST)]
    ),
    "Gone is not believed of a young run": Row(
        replace(ACTIVE, doubt_until=101), USUAL, Reported(Gone()), Active, [do.Publish(Running())]
    ),
    "Gone is believed of a run that has been seen": Row(
        ACTIVE, USUAL, Reported(Gone()), Finished, [do.Publish(LOST)], fields={"todo": (KILL,)}
    ),
    "an end is recorded before a restart": Row(
        ACTIVE,
        situation(policy="OnFailure"),
        Reported(FAILURE),
        Restarting,
        [do.Record(Waiting(previous=FAILURE))],
    ),
    "a failure of the provider's ends a pod that would restart": Row(
        ACTIVE,
        situation(policy="Always"),
        Reported(Ended(failure="TimeLimit", message="late")),
        Finished,
        [do.Publish(Ended(failure="TimeLimit", message="late"), PodFailure("TimeLimit", "late"))],
    ),
    "an edit is resolved for a provider that takes updates": Row(
        replace(ACTIVE, given=POD),
        situation(metadata={"labels": {"a": "b"}}, can={"takes_updates": True}),
        None,
        Active,
        [do.Publish(Running()), do.Resolve(starting=False)],
    ),
    "an unchanged pod is resolved again when its token is due": Row(
        replace(ACTIVE, given=POD),
        situation(refresh_at=500, can={"takes_updates": True}),
        None,
        Active,
        [do.Publish(Running())],
        wake_at=500,
    ),
    "a pod wakes for its deadline": Row(
        ACTIVE, with_deadline(60, age=45), None, Active, [do.Publish(Running())], wake_at=115
    ),
    "a pod past its deadline is stopped": Row(
        ACTIVE, with_deadline(60, age=60), None, Stopping, [KILLING, do.Stop(30)], wake_at=101.5
    ),
    "a pre-empted pod is stopped": Row(
        ACTIVE,
        situation(preempted=True),
        None,
        Stopping,
        [KILLING, do.Stop(30)],
        fields={"failure": PREEMPTING},
        wake_at=101.5,
    ),
    "a runner may record Killing itself": Row(
        ACTIVE,
        deleted(9, can={"records_container_events": True}),
        None,
        Stopping,
        [do.Stop(9)],
        wake_at=101.5,
    ),
    "a pod that is deleted by force is killed": Row(
        ACTIVE, situation(in_api=False), None, Stopping, [KILLING, KILL], wake_at=101.5
    ),
    "a runner may ask for a least grace": Row(
        ACTIVE,
        situation(in_api=False, can={"least_grace": 1}),
        None,
        Stopping,
        [KILLING, do.Stop(1)],
        wake_at=101.5,
    ),
    "a graceful stop is sent once": Row(
        STOPPING, deleted(), Done(do.Stop(20)), Stopping, [do.Publish(Running())], wake_at=120
    ),
    "what is known is published during a slow stop": Row(
        STOPPING, deleted(busy=True), None, Stopping, [do.Publish(Running())]
    ),
    "a shorter grace is sent at once": Row(
        STOPPING,
        deleted(5, busy=True),
        None,
        Stopping,
        [do.Stop(5)],
        fields={"kill_at": 105},
        wake_at=101.5,
    ),
    "the kill comes when the grace is over": Row(
        replace(STOPPING, kill_at=100), deleted(), None, Stopping, [KILL], wake_at=101.5
    ),
    "the kill is repeated": Row(
        replace(STOPPING, kill_at=100),
        deleted(),
        Done(KILL),
        Stopping,
        [do.Publish(Running())],
        wake_at=105,
    ),
    "no back-off delays the kill": Row(
        replace(STOPPING, kill_at=101, retry=Retry(failures=20)),
        deleted(),
        Failed(do.Stop(1), OSError()),
        Stopping,
        [do.Publish(Running())],
        wake_at=101,
    ),
    "a run that turns up late is stopped again": Row(
        replace(STOPPING, gone_since=90, retry=Retry(at=120)),
        deleted(),
        Reported(Running()),
        Stopping,
        [do.Stop(20)],
        wake_at=101.5,
    ),
    "nonsense after a kill ends the run": Row(
        replace(STOPPING, killed=True),
        deleted(),
        Reported(None),
        Finished,
        [do.Publish(Ended(message="the provider did not say how it ended"))],
    ),
    "an end that stop has answered needs no kill": Row(
        STOPPING,
        deleted(),
        Done(do.Stop(20), FAILURE),
        Finished,
        [do.Publish(FAILURE)],
        fields={"todo": ()},
    ),
    "a restart follows its clean-up": Row(
        Restarting(STARTED, FAILURE, (KILL,)),
        situation(policy="Always"),
        Done(KILL),
        Pending,
        [do.Admit()],
    ),
    "the end is published before the last kill": Row(
        FINISHED, USUAL, None, Finished, [do.Publish(Ended(exit_code=0))]
    ),
    "a published end is killed": Row(
        FINISHED, situation(status={"phase": "Succeeded"}), None, Finished, [KILL]
    ),
    "a finished pod keeps its run until it is deleted": Row(
        FINISHED, situation(status={"phase": "Succeeded"}), Done(KILL), Finished, []
    ),
    "a deleted pod's runs are removed before the pod": Row(
        Finished(replace(STARTED, previous="old"), FAILURE, None, ()),
        deleted(status={"phase": "Failed"}),
        None,
        Removing,
        [do.Remove(previous=True)],
        fields={"todo": (do.Remove(previous=True), do.Remove(), do.Delete())},
    ),
    "a failed removal is tried again later": Row(
        Removing(STARTED, (do.Remove(), do.Delete())),
        deleted(),
        Failed(do.Remove(), OSError()),
        Removing,
        [],
        wake_at=roughly(100.1),
    ),
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS.keys())
def test_a_step(row):
    taken = step(row.state, row.situation, row.news, NOW)
    assert type(taken.state) is row.becomes
    assert list(taken.actions) == row.actions
    assert taken.wake_at == row.wake_at
    for name, value in (row.fields or {}).items():
        assert getattr(taken.state, name) == value
