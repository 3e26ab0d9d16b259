"""Checking what a provider returns, field by field. `client.py` does so with every answer.

A bad field is reported by name and replaced with a safe value. The other fields are kept, so that
one mistake neither hides a run's end nor reaches the API server. `_FIELD_CHECKS`, at the end, has
the check of each field.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from ipaddress import IPv6Address, ip_address
from types import UnionType
from typing import Any, NamedTuple, TypeAlias

from vknode.contract.access import Usage
from vknode.contract.run import Run
from vknode.contract.state import Blocked, Ended, Present, RetryLater, Sandbox, State
from vknode.errors import explain
from vknode.podspec.values import as_text

Warn: TypeAlias = Callable[[str], None]
"""This is told what was wrong with an answer."""

_LONGEST_REASON = 128
_KEEP_AS_TEXT = object()


def checked(answer: object, warn: Warn) -> State | None:
    """Return the answer with its bad fields replaced, or None if it is no state at all."""
    if not isinstance(answer, State):
        warn(_mistake("state", answer, "Waiting, Running, Ended or Gone"))
        return None
    fields = _checked_fields(answer, warn, path="")
    if isinstance(answer, Present):
        fields["containers"] = _checked_containers(answer.containers, warn)
    return replace(answer, **fields)


def answers_for(keys: Iterable[str], answer: object) -> dict[str, object]:
    """Return what an answer of `observe` says about each run, unchecked.

    An answer that is no mapping is a bad answer about each run.
    """
    if isinstance(answer, Mapping):
        return {key: answer[key] for key in keys if key in answer}
    if isinstance(answer, State):  # it does not say which run it is about, so it must not pass
        answer = [answer]
    return dict.fromkeys(keys, answer)


def checked_runs(found: Iterable[object], warn: Warn) -> Iterator[Run]:
    """Yield the valid runs in an answer of `discover`."""
    for run in found:
        if isinstance(run, Run) and isinstance(run.key, str):
            yield replace(run, handle=as_text(run.handle or ""))
        else:
            warn(_mistake("discovered run", run, "a Run with a key"))


def checked_sandbox(answer: Any, warn: Warn) -> Sandbox:
    """Return an answer of `open_sandbox`, which may be only the addresses, as a valid Sandbox."""
    sandbox = answer if isinstance(answer, Sandbox) else Sandbox(addresses=answer)
    public = _checked_fields(sandbox, warn, path="")
    return Sandbox(**public, _name_server=sandbox._name_server, _published=sandbox._published)


def checked_usage(answer: object, warn: Warn) -> Usage | None:
    """Return the answer if it is a valid Usage, and otherwise None."""
    if isinstance(answer, Usage):
        amounts = (answer.cpu_seconds, answer.memory_bytes, answer.cpu_cores or 0)
        if all(_is_finite(amount) and 0 <= amount < 2**63 for amount in amounts):
            return answer
    warn(_mistake("usage", answer, "a Usage whose numbers are 0 or more"))
    return None


def blocked_by(error: RetryLater, warn: Warn = lambda _: None) -> tuple[Blocked, float | None]:
    """Return the state that a pod shows for a RetryLater, and the delay that the error asks for."""
    # A subclass with a constructor of its own may not have set these two.
    reason = getattr(error, "reason", None) or "ProviderBusy"
    delay = getattr(error, "after", None)
    if delay is not None and not _is_finite(delay):
        warn(_mistake("RetryLater.after", delay, "a number of seconds"))
        delay = None
    message = as_text(explain(error)) if str(error) else "the provider will be asked again"
    return Blocked(reason=as_text(reason), message=message), delay


def require(answer: object, kind: type | UnionType, name: str) -> None:
    """Raise TypeError for a wrong answer that has no safe replacement."""
    if not isinstance(answer, kind):
        raise TypeError(_mistake(name, answer, getattr(kind, "__name__", str(kind))))


def _checked_containers(containers: object, warn: Warn) -> dict[str, Present]:
    if not isinstance(containers, Mapping):
        warn(_mistake("containers", containers, "a mapping of names to states"))
        return {}
    good = {}
    for name, state in containers.items():
        path = f"containers[{name!r}]"
        if isinstance(state, Present):
            good[name] = replace(state, **_checked_fields(state, warn, f"{path}."))
        else:
            warn(_mistake(path, state, "Waiting, Running or Ended"))
    return good


def _checked_fields(state: State | Sandbox, warn: Warn, path: str) -> dict[str, Any]:
    """Return the checked value of each field but `containers`. `path` comes before their names."""
    fields = {}
    for name in _FIELD_CHECKS.keys() & state.__dataclass_fields__.keys():
        fields[name] = _checked_field(name, getattr(state, name), warn, path)
    previous = fields.get("previous")
    if previous and not path.endswith("previous."):  # nothing reads the end before that one
        its_fields = _checked_fields(previous, warn, f"{path}previous.")
        fields["previous"] = replace(previous, **its_fields)
    return fields


def _checked_field(name: str, value: object, warn: Warn, path: str) -> Any:
    check = _FIELD_CHECKS[name]
    try:
        return check.convert(value)
    except (TypeError, ValueError):
        warn(_mistake(path + name, value, check.expected))
    if check.replacement is _KEEP_AS_TEXT:
        return as_text(value)
    return check.replacement


def _mistake(name: str, value: object, expected: str) -> str:
    return as_text(f"the provider's {name} is {value!r:.80}, not {expected}")


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf


def _text(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TypeError
    return as_text(value)


def _camel_case_word(value: object) -> str:
    text = _text(value)
    if not text:
        return ""
    is_word = text.isascii() and text.isalnum() and len(text) <= _LONGEST_REASON
    if not (is_word and text[0].isupper()):
        raise ValueError
    return text


def _flag(value: object) -> bool:
    if value not in (True, False):
        raise TypeError
    return bool(value)


def _exit_code(value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError
    if not -(2**31) <= value < 2**31:
        raise ValueError
    return int(value)


def _count(value: object) -> int:
    """Accept a count that still fits into 32 bits once vknode has added its own."""
    if not (isinstance(value, int) and 0 <= value < 2**30):
        raise ValueError
    return int(value)


def _time(value: object) -> datetime | None:
    """Accept a time whose year has four digits in every time zone."""
    if value is None:
        return None
    if not (isinstance(value, datetime) and 1000 < value.year < 9999):
        raise ValueError
    return value


def _end(value: object) -> Ended | None:
    if not isinstance(value, Ended | None):
        raise TypeError
    return value


def _addresses(value: object) -> tuple[str, ...]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise TypeError
    addresses = [ip_address(str(text)) for text in value]
    if any(isinstance(address, IPv6Address) and address.scope_id for address in addresses):
        raise ValueError
    families = {address.version for address in addresses}
    if len(families) != len(addresses):
        raise ValueError
    return tuple(map(str, addresses))


class _FieldCheck(NamedTuple):
    convert: Callable[[object], object]
    """This returns a good value in its usual form, or raises TypeError or ValueError."""
    expected: str
    replacement: object


_FIELD_CHECKS = {
    "handle": _FieldCheck(_text, "text", _KEEP_AS_TEXT),
    "image_id": _FieldCheck(_text, "text", ""),
    "reason": _FieldCheck(_text, "text", _KEEP_AS_TEXT),
    "message": _FieldCheck(_text, "text", _KEEP_AS_TEXT),
    "failure": _FieldCheck(_camel_case_word, "one CamelCase word", "ProviderFailure"),
    "addresses": _FieldCheck(_addresses, "a list of IP addresses, at most one per family", ()),
    "restarts": _FieldCheck(_count, "a count", 0),
    "previous": _FieldCheck(_end, "an Ended", None),
    "started": _FieldCheck(_flag, "True or False", False),
    "ready": _FieldCheck(_flag, "True or False", False),
    "preempted": _FieldCheck(_flag, "True or False", False),
    "exit_code": _FieldCheck(_exit_code, "a 32-bit integer", None),
    "started_at": _FieldCheck(_time, "a datetime", None),
    "finished_at": _FieldCheck(_time, "a datetime", None),
}
