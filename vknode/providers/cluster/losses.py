"""What the remote cluster leaves out of a pod that it accepts. No I/O.

An API server drops a field that it does not know, or whose feature gate is off, without an error.
Its admission may remove or change any other.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from vknode.kube.objects import Object

_SECURITY_FIELDS = {
    "automountServiceAccountToken",
    "hostUsers",
    "readOnly",
    "recursiveReadOnly",
    "runtimeClassName",
    "securityContext",
    "subPath",
    "subPathExpr",
}
# Values that mean the same as leaving the field out.
_DEFAULTS = {
    "hostUsers": True,
    "procMount": "Default",
    "recursiveReadOnly": "Disabled",
    "supplementalGroupsPolicy": "Merge",
}


class Loss(NamedTuple):
    path: str
    """Such as `spec.containers[main].securityContext.procMount`."""
    of_security: bool


def losses(sent: Object, stored: Object) -> list[Loss]:
    """Each field of the spec that is missing, and each security field that has another value."""
    return sorted(set(_compare(sent["spec"], stored["spec"], "spec", of_security=False)))


def _compare(sent: Any, stored: Any, path: str, *, of_security: bool) -> Iterator[Loss]:
    if isinstance(sent, dict):
        for field, value in sent.items():
            kept = (stored or {}).get(field)
            if kept is not None or value != _DEFAULTS.get(field):
                inside = of_security or field in _SECURITY_FIELDS
                yield from _compare(value, kept, f"{path}.{field}", of_security=inside)
    elif isinstance(sent, list):
        yield from _compare_items(sent, stored or [], path, of_security=of_security)
    elif sent != "" and (stored is None or (of_security and stored != sent)):
        yield Loss(path, of_security)


def _compare_items(
    sent: list[Any], stored: list[Any], path: str, *, of_security: bool
) -> Iterator[Loss]:
    """Admission may add items anywhere, so each is compared with the one that is most like it."""
    candidates = defaultdict(list)
    for item in stored:
        candidates[_identity(item)].append(item)
    for item in sent:
        name = _identity(item)
        where = f"{path}[{name}]" if name else path
        outcomes = (
            list(_compare(item, candidate, where, of_security=of_security))
            for candidate in candidates.get(name, [None])
        )
        yield from min(outcomes, key=len)


def _identity(item: Any) -> str:
    return str(item.get("mountPath") or item.get("name", "")) if isinstance(item, dict) else ""
