"""Label selectors, as kubectl's `--selector` takes them.

A selector is a list of requirements, separated by commas, and labels must meet all of them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from vknode.podspec.values import check_labels

_SEPARATOR = re.compile(r",(?![^(]*\))")  # a comma that is not in parentheses
_REQUIREMENT = re.compile(
    r"(?P<absent>!?)\s*(?P<key>[^\s=!(]+)"  # `a` or `!a`
    r"(?:\s*(?P<sign>!=|==?)\s*(?P<value>\S*)"  # and then perhaps `=b`, `==b` or `!=b`
    r"|\s+(?P<word>(?i:in|notin))\s*\((?P<values>.*)\))?"  # or `in (b,c)` or `notin (b,c)`
)
_LENGTH_LIMIT = 4096  # since the time that the patterns take grows faster than the text


class LabelSelector:
    """This is a parsed selector, such as `app=web,tier!=db,zone in (a,b),gpu,!spot`.

    An empty selector matches everything.
    """

    def __init__(self, text: str) -> None:
        """Parse a selector. Raises ValueError if the text is not one."""
        if len(text) > _LENGTH_LIMIT:
            raise ValueError(f"a selector may have at most {_LENGTH_LIMIT} characters")
        parts = [part.strip() for part in _SEPARATOR.split(text)]
        self._requirements = [_parse_requirement(part) for part in parts if part]
        self._keys = {requirement.key for requirement in self._requirements}

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Say whether the labels meet every requirement of the selector."""
        for requirement in self._requirements:
            if requirement.values is None:
                found = requirement.key in labels
            else:
                found = labels.get(requirement.key) in requirement.values
            if found == requirement.negated:
                return False
        return True


@dataclass(frozen=True, slots=True)
class _LabelRequirement:
    """This asks for a label with one of some values or, if it is negated, for no such label."""

    key: str
    values: frozenset[str] | None
    """This is None if any value will do."""
    negated: bool


def _parse_requirement(text: str) -> _LabelRequirement:
    match = _REQUIREMENT.fullmatch(text)
    if not match:
        raise _malformed(text)
    key = match["key"]
    operator = (match["sign"] or match["word"] or "").lower()
    if match["absent"] and operator:
        raise _malformed(text)

    listed = match["value"] or match["values"] or ""
    values = frozenset(value.strip() for value in listed.split(","))
    for value in values:  # there is always one, if only the empty one, so the key is checked too
        check_labels({key: value})

    if not operator:
        return _LabelRequirement(key, None, negated=bool(match["absent"]))
    return _LabelRequirement(key, values, negated=operator in ("!=", "notin"))


def _malformed(text: str) -> ValueError:
    return ValueError(f"{text!r} is not a requirement such as a=b, a!=b, a in (b,c), a or !a")
