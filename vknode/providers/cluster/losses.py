"""What the remote cluster leaves out of a pod that it accepts. No I/O.

An API server drops a field that it does not know, or whose feature gate is off, without an error.
Its admission may remove or change any other. `provider.py` refuses a pod that would lose a field
of security, and warns of any other loss.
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
# These values mean the same as leaving the field out.
_DEFAULTS = {
    "hostUsers": True,
    "procMount": "Default",
    "recursiveReadOnly": "Disabled",
    "supplementalGroupsPolicy": "Merge",
}


class Loss(NamedTuple):
    """This is a field that the remote has not kept as it was sent."""

    path: str
    """A path looks like `spec.containers[main].securityContext.procMount`."""
    of_security: bool


def losses(sent: Object, stored: Object) -> list[Loss]:
    """Return each field of the spec that is missing, and each field of security that differs."""
    found = _compare(sent["spec"], stored["spec"], "spec", of_security=False)
    return sorted(set(found))


def _compare(sent: Any, stored: Any, path: str, *, of_security: bool) -> Iterator[Loss]:
    """Yield the losses in one value of the spec. `stored` is None if the remote has dropped it."""
    if isinstance(sent, dict):
        yield from _compare_fields(sent, stored or {}, path, of_security=of_security)
    elif isinstance(sent, list):
        yield from _compare_items(sent, stored or [], path, of_security=of_security)
    elif sent != "":  # an API server stores no empty text
        is_dropped = stored is None
        is_weakened = of_security and stored != sent
        if is_dropped or is_weakened:
            yield Loss(path, of_security)


def _compare_fields(
    sent: Object, stored: Object, path: str, *, of_security: bool
) -> Iterator[Loss]:
    for field, value in sent.items():
        kept = stored.get(field)
        if kept is None and value == _DEFAULTS.get(field):
            continue
        is_security = of_security or field in _SECURITY_FIELDS
        yield from _compare(value, kept, f"{path}.{field}", of_security=is_security)


def _compare_items(
    sent: list[Any], stored: list[Any], path: str, *, of_security: bool
) -> Iterator[Loss]:
    """Compare each item with the stored one most like it, as admission may add items anywhere."""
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
    """Return what tells an item from the others in its list, or an empty text if nothing does."""
    if not isinstance(item, dict):
        return ""
    return str(item.get("mountPath") or item.get("name", ""))
