"""Each scenario shows the same on vknode as on a real kubelet."""

import difflib

import pytest

from tests.kubelet.differences import DIFFERENCES, applies, expected_of
from tests.kubelet.observation import applicable, render
from tests.kubelet.results import flaws
from tests.kubelet.scenario import ALL, load_scenarios

CASES = [
    pytest.param(provider, scenario, id=f"{provider}-{scenario.id}")
    for provider in (*ALL, "mock")
    for scenario in load_scenarios()
    if applies(provider, scenario)
]


def fail(*lines):
    pytest.fail("\n".join(lines), pytrace=False)


def sound_observation(results, scenario):
    """The kubelet's."""
    result = results.of_kubelet(scenario)
    if problems := flaws(scenario, result):
        shown = render(result["observation"])
        fail("it fails on the kubelet:", *problems, *shown, f"logs: {results.logs('kubelet')}")
    return result["observation"]


@pytest.mark.parametrize(
    "scenario", [entry for entry in load_scenarios() if not entry.on], ids=lambda entry: entry.id
)
def test_works(results, scenario):
    sound_observation(results, scenario)


@pytest.mark.parametrize(("provider", "scenario"), CASES)
def test_same(results, provider, scenario):
    reference = sound_observation(results, scenario)
    expected = expected_of(provider, scenario, reference)
    if any(provider in entry.on and scenario.id in entry.instead for entry in DIFFERENCES):
        assert expected != applicable(reference, provider), "a stale difference"

    result = results.of_provider(provider, scenario)
    old, new = render(expected), render(result["observation"])
    diff = list(difflib.unified_diff(old, new, "expected", provider, lineterm="", n=1))
    if result["error"] or diff:
        diff = diff if result["observation"] else []
        fail(result["error"] or "it differs", *diff, f"logs: {results.logs(provider)}")
