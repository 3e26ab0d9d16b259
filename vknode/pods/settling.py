"""How `lifecycle.py` doubts a `Gone`. `backend/rules/settling.py` has the reason, and the rule.

A pod has two cases:

- `start` has returned. `Gone` is then doubted until the state's `doubt_until`, unless the runner
  does that itself, container by container.
- The outcome of `start` is unknown. `Gone` must then last for `settling_time`, from `gone_since`.
"""

import math
from dataclasses import replace
from typing import TypeVar

from vknode.backend.rules import settling
from vknode.contract.state import Gone, State
from vknode.pods.checkpoint import Stage
from vknode.pods.situation import Situation
from vknode.pods.state import Active, Stopping, Unconfirmed
from vknode.system.clock import Now

_Watched = TypeVar("_Watched", Unconfirmed, Stopping)


def doubt_after_start(situation: Situation, now: Now) -> float:
    """Return the `doubt_until` of a run whose `start` has just returned."""
    return settling.doubt_until(None, _settling_after_start(situation), now)


def with_bounded_doubt(state: Active, situation: Situation, now: Now) -> Active:
    """Set the doubt about an adopted run, and end a doubt that no answer has settled."""
    if not state.doubt_until:
        return state
    if state.doubt_until == math.inf:
        settling_time = _settling_after_start(situation)
        doubt_until = settling.doubt_until(situation.running_since, settling_time, now)
        return replace(state, doubt_until=doubt_until)
    if settling.is_followed_up(state.doubt_until, now.monotonic, situation.capabilities):
        return state
    return replace(state, doubt_until=0)


def with_report(state: _Watched, report: State, situation: Situation, now: Now) -> _Watched:
    """Take in a report about a run that may not exist. A `Gone` that is believed becomes `Lost`."""
    if not isinstance(report, Gone):
        checkpoint = state.checkpoint.at(Stage.STARTED, report.handle)
        return replace(state, checkpoint=checkpoint, report=report)
    gone_since = min(state.gone_since, now.monotonic)
    believed_at = 0.0
    if state.checkpoint.stage is Stage.STARTING:
        believed_at = gone_since + situation.capabilities.settling_time
    elif isinstance(state, Stopping):
        believed_at = state.doubt_until
    if now.monotonic < believed_at:
        return replace(state, gone_since=gone_since)
    return replace(state, report=settling.lost(report))


def _settling_after_start(situation: Situation) -> float:
    capabilities = situation.capabilities
    return 0 if capabilities.doubts_each_container else capabilities.settling_time
