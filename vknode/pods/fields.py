"""This module warns of the fields of a pod that a provider will not carry out.

`fields.csv` says what each built-in provider does with each field. A field is carried out (`yes`),
`refused`, `warned` about, or `irrelevant`. The table lists the children of a field too, unless that
field is used or ignored as a whole. `admission.py` has the warnings recorded as Events.
"""

import csv
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from vknode.kube.objects import Object

_TABLE = files("vknode.pods").joinpath("fields.csv")

ROWS = list(csv.DictReader(_TABLE.read_text().splitlines()))
"""Each row has a `parent`, the `fields` under it that fare alike, and a column per provider."""
FIELDS = {(row["parent"], field): row for row in ROWS for field in row["fields"].split()}
"""This has each field's row, by parent and name. The fields of the spec have the parent ""."""

_PARENTS = {parent for parent, _ in FIELDS}
# The table lists the children of these fields only once, under the name that is given here.
_SHARED_PARENTS = {
    "initContainers": "containers",
    "ephemeralContainers": "containers",
    "livenessProbe": "probe",
    "readinessProbe": "probe",
    "startupProbe": "probe",
    "postStart": "hook",
    "preStop": "hook",
    "httpGet": "httpGet",
    "exec": "exec",
    "tcpSocket": "tcpSocket",
    "appArmorProfile": "profile",
    "seccompProfile": "profile",
    "seLinuxOptions": "seLinuxOptions",
    "configMapKeyRef": "keyRef",
    "secretKeyRef": "keyRef",
    "configMapRef": "objectRef",
    "secretRef": "objectRef",
    "fieldRef": "fieldRef",
    "resourceFieldRef": "resourceFieldRef",
    "items": "items",
}


def parent_for(parent: str, field: str) -> str | None:
    """Return the name under which the table lists a field's children, or None if it does not."""
    path = _SHARED_PARENTS.get(field) or _path(parent, field)
    return path if path in _PARENTS else None


def field_warnings(manifest: Object, provider: str) -> Iterator[tuple[str, str]]:
    """Yield the reason and the message of each warning about a pod's fields.

    A provider that has no column in the table gets only the one about fields that the table lacks.
    """
    unknown: set[str] = set()
    ignored: set[str] = set()
    _walk("", manifest["spec"], _table_for(provider), unknown, ignored)
    if unknown:
        paths = ", ".join(sorted(unknown))
        yield "UnknownFields", f"this version of vknode does not know {paths}"
    if ignored:
        paths = ", ".join(sorted(ignored))
        yield "FieldsIgnored", f"provider {provider} does not carry out {paths}"


class _Field(NamedTuple):
    is_warned: bool
    children: str | None
    """The table lists the field's children under this name."""


@cache
def _table_for(provider: str) -> dict[str, dict[str, _Field]]:
    """Return one provider's column by parent and field. Every pod is checked against it."""
    table: dict[str, dict[str, _Field]] = {parent: {} for parent in _PARENTS}
    for (parent, field), row in FIELDS.items():
        table[parent][field] = _Field(row.get(provider) == "warned", parent_for(parent, field))
    return table


def _walk(
    parent: str,
    value: Any,
    table: dict[str, dict[str, _Field]],
    unknown: set[str],
    ignored: set[str],
) -> None:
    """Add the paths of the fields that are unknown or ignored, as deep as the table goes."""
    known = table[parent]
    holders = value if isinstance(value, list) else [value]
    for holder in filter(None, holders):
        for field, child in holder.items():
            if field not in known:
                unknown.add(_path(parent, field))
                continue
            is_warned, children = known[field]
            if is_warned and _asks_for_something(field, holder):
                ignored.add(_path(parent, field))
            if children:
                _walk(children, child, table, unknown, ignored)


def _asks_for_something(field: str, holder: Mapping[str, Any]) -> bool:
    """Say whether ignoring a field makes a difference, given the value that it has."""
    value = holder[field]
    match field:
        case "allowPrivilegeEscalation":
            return not value
        case "appArmorProfile" | "seccompProfile":
            return bool(value["type"] != "Unconfined")
        case "hostPort":
            return bool(value != holder["containerPort"])
        case "limits":
            return bool(value.keys() - {"memory", "ephemeral-storage"})
        case "mode" | "protocol":
            return value not in ("Plaintext", "HTTP1")
        case "user" | "defaultUser":
            return True
        case "mountPropagation" | "recursiveReadOnly":
            return value not in ("None", "Disabled")
    return bool(value)


def _path(parent: str, field: str) -> str:
    return f"{parent}.{field}" if parent else field
