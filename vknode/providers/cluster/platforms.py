"""The operating system and architecture of remote machines, and what a pod asks of them. No I/O.

A pod's other wishes for a place name labels of the local cluster, and stay there. These labels
mean the same in every cluster, and an image may run on nothing else. So `outbound.py` passes on
what a pod says about them.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from vknode.kube.node_selector import PREFERRED, REQUIRED, is_empty, meets_all
from vknode.kube.objects import Object

_OS = "kubernetes.io/os"
_ARCHITECTURE = "kubernetes.io/arch"
# This maps each label that names a platform to the one that every remote machine is sure to have.
_LABELS = {
    _OS: _OS,
    _ARCHITECTURE: _ARCHITECTURE,
    f"beta.{_OS}": _OS,
    f"beta.{_ARCHITECTURE}": _ARCHITECTURE,
}


class Platform(NamedTuple):
    """A platform is the kind of machine that an image is built for."""

    os: str = "linux"
    architecture: str = "amd64"


def platform_of(node: Object | None) -> Platform:
    """Return the platform that a Node's labels name, with the defaults for what they do not."""
    default = Platform()
    if not node:
        return default
    labels = node.get("metadata", {}).get("labels", {})
    return Platform(labels.get(_OS, default.os), labels.get(_ARCHITECTURE, default.architecture))


def platform_to_show(machines: Collection[Platform], shown: Platform) -> Platform:
    """Return the platform that the Node shows while a machine has it, and else the commonest."""
    if not machines or shown in machines:
        return shown
    counts = Counter(machines)
    return max(sorted(counts), key=lambda platform: counts[platform])  # sorted, to settle a tie


def platform_placement(spec: Object, node: Object | None) -> Object:
    """Return the `nodeSelector` and `affinity` of the remote pod, for a pod on this local Node."""
    placement: Object = {}
    given = spec.get("nodeSelector", {})
    selector = {_LABELS[key]: value for key, value in given.items() if key in _LABELS}
    if selector:
        placement["nodeSelector"] = selector
    wanted = spec.get("affinity", {}).get("nodeAffinity", {})
    affinity = _node_affinity(wanted, node)
    if affinity:
        placement["affinity"] = {"nodeAffinity": affinity}
    return placement


def _node_affinity(wanted: Object, node: Object | None) -> Object:
    """Return what a local pod's `nodeAffinity` says about platforms."""
    affinity: Object = {}
    terms = wanted.get(REQUIRED, {}).get("nodeSelectorTerms", [])
    required = _required_terms(terms, node)
    if required:
        affinity[REQUIRED] = {"nodeSelectorTerms": required}
    preferred = _preferences(wanted.get(PREFERRED, []))
    if preferred:
        affinity[PREFERRED] = preferred
    return affinity


def _preferences(weighted_terms: list[Object]) -> list[Object]:
    """Return the preferences that are about the platform and about nothing else."""
    kept = []
    for weighted in weighted_terms:
        term = weighted["preference"]
        if is_empty(_about_the_rest(term)) and not is_empty(term):
            kept.append(weighted | {"preference": _about_platform(term)})
    return kept


def _required_terms(terms: list[Object], node: Object | None) -> list[Object]:
    """Return the remote pod's required terms, or none if any platform will do.

    Terms are alternatives, so one that was meant for other local Nodes must allow nothing.
    """
    terms = [term for term in terms if not is_empty(term)]
    for_this_node = [term for term in terms if node and meets_all(node, _about_the_rest(term))]
    applicable = for_this_node or terms  # a pod that names its node may match none
    remote_terms = [_about_platform(term) for term in applicable]
    if any(map(is_empty, remote_terms)):
        return []  # one alternative accepts any platform
    return remote_terms


def _about_platform(term: Object) -> Object:
    """Return the part of a term that is about the platform, in the labels of the remote."""
    expressions = [
        entry | {"key": _LABELS[entry["key"]]}
        for entry in term.get("matchExpressions", ())
        if entry["key"] in _LABELS
    ]
    return {"matchExpressions": expressions}


def _about_the_rest(term: Object) -> Object:
    """Return the part of a term that is not about the platform."""
    expressions = term.get("matchExpressions", ())
    others = [entry for entry in expressions if entry["key"] not in _LABELS]
    return term | {"matchExpressions": others}
