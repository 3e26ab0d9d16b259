"""Label selectors, as kubectl's `--selector` takes them."""

import re
from collections.abc import Mapping

from vknode.values import check_labels

_SEPARATOR = re.compile(r",(?![^(]*\))")  # a comma that is not in parentheses
_REQUIREMENT = re.compile(
    r"(?P<absent>!?)\s*(?P<key>[^\s=!(]+)"
    r"(?:\s*(?P<sign>!=|==?)\s*(?P<value>\S*)|\s+(?P<word>(?i:in|notin))\s*\((?P<values>.*)\))?"
)
_LENGTH_LIMIT = 4096


class LabelSelector:
    """Such as `app=web,tier!=db,zone in (a,b),gpu,!spot`. An empty one matches everything."""

    def __init__(self, text: str) -> None:
        """Raises ValueError."""
        if len(text) > _LENGTH_LIMIT:
            raise ValueError(f"a selector may have at most {_LENGTH_LIMIT} characters")
        parts = (part.strip() for part in _SEPARATOR.split(text))
        self._requirements = [_parse(part) for part in parts if part]

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(
            (key in labels if values is None else labels.get(key) in values) != negated
            for key, values, negated in self._requirements
        )


def _parse(text: str) -> tuple[str, frozenset[str] | None, bool]:
    """The key, its values or None for any, and whether the requirement is negated."""
    match = _REQUIREMENT.fullmatch(text)
    operator = (match["sign"] or match["word"] or "").lower() if match else ""
    if not match or (match["absent"] and operator):
        raise ValueError(f"{text!r} is not a requirement such as a=b, a!=b, a in (b,c), a or !a")
    values = frozenset(map(str.strip, (match["value"] or match["values"] or "").split(",")))
    for value in values:
        check_labels({match["key"]: value})
    negated = bool(match["absent"]) or operator in ("!=", "notin")
    return match["key"], values if operator else None, negated
