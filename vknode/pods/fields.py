"""What each built-in provider does with each field of a pod, as `fields.csv` has it.

A field is carried out (`yes`), `refused`, `warned` about, or `irrelevant`. The table lists the
children of a field too, unless that field is used or ignored as a whole.
"""

import csv
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any

from vknode.kube.objects import Object

ROWS = list(csv.DictReader(files("vknode.pods").joinpath("fields.csv").read_text().splitlines()))
FIELDS = {(row["parent"], field): row for row in ROWS for field in row["fields"].split()}
_PARENTS = {parent for parent, _ in FIELDS}
# Fields whose children the table lists once, under another name.
_SHARED = {
    **dict.fromkeys(("initContainers", "ephemeralContainers"), "containers"),
    **dict.fromkeys(("livenessProbe", "readinessProbe", "startupProbe"), "probe"),
    **dict.fromkeys(("postStart", "preStop"), "hook"),
    "httpGet": "httpGet",
}


def parent_for(parent: str, field: str) -> str | None:
    """The name under which the table lists this field's children, if it does."""
    path = _SHARED.get(field) or _path(parent, field)
    return path if path in _PARENTS else None


def field_warnings(pod: Object, provider: str) -> Iterator[tuple[str, str]]:
    """Reasons and messages. Any provider gets those about fields that the table lacks."""
    unknown, ignored = set(), set()
    for parent, field, holder in _walk("", pod["spec"]):
        if not (row := FIELDS.get((parent, field))):
            unknown.add(_path(parent, field))
        elif row.get(provider) == "warned" and _asks_for_something(field, holder):
            ignored.add(_path(parent, field))
    if unknown:
        yield "UnknownFields", f"this version of vknode does not know {', '.join(sorted(unknown))}"
    if ignored:
        yield (
            "FieldsIgnored",
            f"provider {provider} does not carry out {', '.join(sorted(ignored))}",
        )


def _walk(parent: str, value: Any) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    for holder in value if isinstance(value, list) else [value]:
        for field, child in (holder or {}).items():
            yield parent, field, holder
            if path := parent_for(parent, field):
                yield from _walk(path, child)


def _asks_for_something(field: str, holder: Mapping[str, Any]) -> bool:
    value = holder[field]
    match field:
        case "allowPrivilegeEscalation":
            return not value
        case "appArmorProfile" | "seccompProfile":
            return bool(value["type"] != "Unconfined")
        case "hostPort":
            return bool(value != holder["containerPort"])
        case "mountPropagation" | "recursiveReadOnly":
            return value not in ("None", "Disabled")
        case "sizeLimit":  # that of a tmpfs is its size
            return holder.get("medium") != "Memory"
    return bool(value)


def _path(parent: str, field: str) -> str:
    return f"{parent}.{field}" if parent else field
