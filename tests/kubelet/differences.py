"""Where vknode differs from a kubelet on purpose. docs/kubelet-parity.md shows the same list."""

from dataclasses import dataclass

from tests.kubelet.observation import applicable, without


@dataclass(frozen=True)
class Difference:
    on: tuple[str, ...]
    what: str
    why: str
    instead: dict[str, dict[str, str | None]]
    """By scenario, the facts that vknode shows instead. None removes those that match a pattern."""


DIFFERENCES = []


def expected_of(provider, scenario, kubelet):
    """What a provider must show, given the kubelet's observation."""
    facts = applicable(kubelet, provider)
    for difference in DIFFERENCES:
        if provider in difference.on and (instead := difference.instead.get(scenario.id)):
            facts = without(facts, [key for key, value in instead.items() if value is None])
            facts |= applicable({key: value for key, value in instead.items() if value}, provider)
    return facts
