"""Checking what a provider returns, field by field.

A bad field is reported by name and replaced with a safe value. The other fields are kept, so that
one mistake neither hides a run's end nor reaches the API server.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from ipaddress import IPv6Address, ip_address
from types import UnionType
from typing import Any, TypeAlias

from vknode.contract.access import Usage
from vknode.contract.run import Run
from vknode.contract.state import Blocked, Ended, Present, RetryLater, Sandbox, State
from vknode.errors import explain

Warn: TypeAlias = Callable[[str], None]

_TEXT_LIMIT = 4096


def checked(answer: object, warn: Warn) -> State | None:
    """The answer with its bad fields replaced, or None if it is no state at all."""
    if not isinstance(answer, State):
        warn(_mistake("state", answer, "Waiting, Running, Ended or Gone"))
        return None
    fields = _checked_fields(answer, warn, "")
    if isinstance(answer, Present):
        fields["containers"] = _checked_containers(answer.containers, warn)
    return replace(answer, **fields)


def answers_for(keys: Iterable[str], answer: object) -> dict[str, object]:
    """What `observe` says about each run, unchecked. If it is no mapping, it is bad for each."""
    if not isinstance(answer, Mapping):
        return dict.fromkeys(keys, [answer] if isinstance(answer, State) else answer)
    return {key: answer[key] for key in keys if key in answer}


def checked_runs(found: Iterable[object], warn: Warn) -> Iterator[Run]:
    for run in found:
        if isinstance(run, Run) and isinstance(run.key, str):
            yield replace(run, handle=as_text(run.handle or ""))
        else:
            warn(_mistake("discovered run", run, "a Run with a key"))


def checked_sandbox(answer: Any, warn: Warn) -> Sandbox:
    sandbox = answer if isinstance(answer, Sandbox) else Sandbox(addresses=answer)
    return Sandbox(**_checked_fields(sandbox, warn, ""))


def checked_usage(answer: object, warn: Warn) -> Usage | None:
    if isinstance(answer, Usage) and all(
        map(_amount, (answer.cpu_seconds, answer.memory_bytes, answer.cpu_cores or 0))
    ):
        return answer
    warn(_mistake("usage", answer, "a Usage whose numbers are 0 or more"))
    return None


def blocked_by(error: RetryLater, warn: Warn = lambda _: None) -> tuple[Blocked, float | None]:
    """What the pod shows for a RetryLater, and the delay that it asks for."""
    reason = getattr(error, "reason", None) or "ProviderBusy"  # a subclass may not set these
    after = getattr(error, "after", None)
    if after is not None and not _number(after):
        warn(_mistake("RetryLater.after", after, "a number of seconds"))
        after = None
    message = as_text(explain(error)) if str(error) else "the provider will be asked again"
    return Blocked(reason=as_text(reason), message=message), after


def require(answer: object, kind: type | UnionType, name: str) -> None:
    """For an answer that is of no use unless it is right. Raises TypeError."""
    if not isinstance(answer, kind):
        raise TypeError(_mistake(name, answer, getattr(kind, "__name__", str(kind))))


def as_text(value: object) -> str:
    """Bounded text that the API server stores unchanged."""
    return str(value)[:_TEXT_LIMIT].encode(errors="replace").decode()


def _checked_fields(state: State | Sandbox, warn: Warn, path: str) -> dict[str, Any]:
    names = _FIELDS.keys() & state.__dataclass_fields__.keys()
    fields = {name: _checked_field(name, getattr(state, name), warn, path) for name in names}
    if (previous := fields.get("previous")) and not path.endswith("previous."):
        fields["previous"] = replace(
            previous, **_checked_fields(previous, warn, f"{path}previous.")
        )
    return fields


def _checked_field(name: str, value: object, warn: Warn, path: str) -> Any:
    convert, expected, fallback = _FIELDS[name]
    try:
        return convert(value)
    except (TypeError, ValueError):
        warn(_mistake(path + name, value, expected))
        return as_text(value) if fallback is _AS_TEXT else fallback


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


def _mistake(name: str, value: object, expected: str) -> str:
    return as_text(f"the provider's {name} is {value!r:.80}, not {expected}")


def _number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf


def _amount(value: Any) -> bool:
    return _number(value) and 0 <= value < 2**63


def _only(good: object, value: Any) -> Any:
    if not good:
        raise ValueError
    return value


def _text(value: object) -> str:
    return "" if value is None else as_text(_only(isinstance(value, str), value))


def _failure(value: object) -> str:
    text = _text(value)
    camel_case = text.isascii() and text.isalnum() and text[0].isupper() and len(text) <= 128
    return str(_only(camel_case or not text, text))


def _flag(value: object) -> bool:
    return bool(_only(value in (True, False), value))


def _exit_code(value: Any) -> int | None:
    if value is None:
        return None
    whole = isinstance(value, int) and not isinstance(value, bool)
    return int(_only(whole and -(2**31) <= value < 2**31, value))


def _count(value: object) -> int:
    return int(_only(isinstance(value, int) and 0 <= value < 2**30, value))


def _time(value: object) -> object:
    return _only(value is None or (isinstance(value, datetime) and 1000 < value.year < 9999), value)


def _previous(value: object) -> object:
    return _only(isinstance(value, Ended | None), value)


def _addresses(value: object) -> tuple[str, ...]:
    texts = _only(isinstance(value, Sequence) and not isinstance(value, str | bytes), value)
    addresses = [ip_address(str(text)) for text in texts]
    for address in addresses:
        _only(not (isinstance(address, IPv6Address) and address.scope_id), address)
    families = {address.version for address in addresses}
    return tuple(map(str, _only(len(families) == len(addresses), addresses)))


_AS_TEXT = object()
# By name: what converts a good value or raises, what is expected, and what replaces a bad value.
_FIELDS: dict[str, tuple[Callable[[object], object], str, object]] = {
    "handle": (_text, "text", _AS_TEXT),
    "image_id": (_text, "text", ""),
    "reason": (_text, "text", _AS_TEXT),
    "message": (_text, "text", _AS_TEXT),
    "failure": (_failure, "one CamelCase word", "ProviderFailure"),
    "addresses": (_addresses, "a list of IP addresses, at most one per family", ()),
    "restarts": (_count, "a count", 0),
    "previous": (_previous, "an Ended", None),
    "started": (_flag, "True or False", False),
    "ready": (_flag, "True or False", False),
    "preempted": (_flag, "True or False", False),
    "exit_code": (_exit_code, "a 32-bit integer", None),
    "started_at": (_time, "a datetime", None),
    "finished_at": (_time, "a datetime", None),
}
