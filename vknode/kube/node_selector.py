"""Matching a Node against the terms of a node affinity, as the scheduler does.

A term is a list of requirements on the Node's labels and on its name. The callers decide how terms
combine: `pods/` when it admits a pod, and the cluster provider when it places a copy.
"""

from collections.abc import Mapping

from vknode.kube.objects import Object, name_of

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def meets_all(node: Object, term: Object) -> bool:
    """Say whether a Node meets each requirement of a term. Ask `is_empty` about the term too."""
    labels = node["metadata"].get("labels", {})
    fields = {"metadata.name": name_of(node)}
    by_label = all(_meets(labels, entry) for entry in term.get("matchExpressions", ()))
    by_field = all(_meets(fields, entry) for entry in term.get("matchFields", ()))
    return by_label and by_field


def is_empty(term: Object) -> bool:
    """Say whether a term has no requirement. Such a term matches no Node."""
    return not (term.get("matchExpressions") or term.get("matchFields"))


def compares(value: str | None, operator: str, bound: str | None) -> bool:
    """Say whether two integers, given as text, are related by the operator `Gt` or `Lt`."""
    try:
        difference = int(value or "") - int(bound or "")
    except ValueError:
        return False
    if operator == "Gt":
        return difference > 0
    if operator == "Lt":
        return difference < 0
    return False


def _meets(labels: Mapping[str, str], requirement: Object) -> bool:
    value = labels.get(requirement["key"])
    values = requirement.get("values", ())
    operator = requirement["operator"]
    match operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    bound = values[0] if values else None
    return compares(value, operator, bound)
