"""The scenarios, the deliberate differences and their page agree. No lab is needed."""

import re

from tests.kubelet.differences import DIFFERENCES
from tests.kubelet.results import flaws
from tests.kubelet.scenario import load_scenarios
from tests.support.agents import ROOT

SCENARIOS = {scenario.id: scenario for scenario in load_scenarios()}


def test_scenarios_have_different_names():
    assert len(SCENARIOS) == len(load_scenarios())


def test_every_scenario_says_what_the_kubelet_must_show():
    assert [name for name, scenario in SCENARIOS.items() if not scenario.shows] == []


def test_an_empty_observation_is_no_reference():
    empty = {"observation": {}, "error": None}
    assert [name for name, scenario in SCENARIOS.items() if not flaws(scenario, empty)] == []


def test_docker_has_many_scenarios_and_few_differences():
    assert sum("docker" in scenario.on for scenario in SCENARIOS.values()) >= 130
    assert sum("docker" in difference.on for difference in DIFFERENCES) <= 10


def test_every_difference_is_asserted_by_scenarios_that_run():
    for difference in DIFFERENCES:
        assert difference.instead, difference.what
        for name in difference.instead:
            assert set(difference.on) <= set(SCENARIOS[name].on), name


def test_the_docs_list_the_same_differences():
    page = (ROOT / "docs/kubelet-parity.md").read_text()
    section = re.search(r"## Deliberate differences\n(.*?)\n## ", page, re.S)[1]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    assert rows == [
        f"| {', '.join(f'`{name}`' for name in entry.on)} | {entry.what} | {entry.why} |"
        for entry in DIFFERENCES
    ]
