"""Finding the few rules that concern a pod, among thousands.

Whether a rule concerns a pod depends on the pod's namespace, its images, and those of its labels
that some rule names. The pods of a workload agree in these, so they share one search.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from vknode.podspec.containers import containers_of
from vknode.providers.mock.behaviour import Rule

_SEARCHES_REMEMBERED = 16_384


class RuleIndex:
    """This holds the rules of a config, and remembers which of them concern each kind of pod."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._named_labels = {key for rule in rules for key in rule.selector._keys}
        self._remembered_search = lru_cache(_SEARCHES_REMEMBERED)(self._search)

    def concerning(self, manifest: Mapping[str, Any]) -> Sequence[Rule]:
        """Return the rules that may apply to a container of the pod, in their order."""
        if not self._rules:
            return ()
        metadata = manifest["metadata"]
        labels = metadata.get("labels", {})
        named = frozenset((key, labels[key]) for key in labels if key in self._named_labels)
        images = frozenset(spec["image"] for spec in containers_of(manifest))
        return self._remembered_search(metadata["namespace"], named, images)

    def _search(
        self, namespace: str, labels: frozenset[tuple[str, str]], images: frozenset[str]
    ) -> tuple[Rule, ...]:
        metadata = {"namespace": namespace, "labels": dict(labels)}
        found = []
        for rule in self._rules:
            if rule.matches(metadata) and any(map(rule.takes_image, images)):
                found.append(rule)
        return tuple(found)
