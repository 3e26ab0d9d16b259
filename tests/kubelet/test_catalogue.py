"""The scenarios, the deliberate differences and their page agree. No lab is needed."""

import re

from tests.kubelet.differences import DIFFERENCES, NOT_ON_SLURM, applies
from tests.kubelet.results import flaws
from tests.kubelet.scenario import ALL, load_scenarios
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
            assert all(applies(provider, SCENARIOS[name]) for provider in difference.on), name


def test_the_docs_list_the_same_differences():
    page = (ROOT / "docs/kubelet-parity.md").read_text()
    section = re.search(r"## Deliberate differences\n(.*?)\n## ", page, re.S)[1]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    assert rows == [
        f"| {', '.join(f'`{name}`' for name in entry.on)} | {entry.what} | {entry.why} |"
        for entry in DIFFERENCES
    ]


def test_the_docs_say_what_is_left_out_on_slurm_and_how_many_run():
    page = (ROOT / "docs/kubelet-parity.md").read_text()
    assert [why for why in NOT_ON_SLURM if f"- {why}\n" not in page] == []
    counts = [sum(applies(node, scenario) for scenario in SCENARIOS.values()) for node in ALL]
    assert re.findall(r"(\d+)\s(?:scenarios for|also apply to|to) `", page) == list(
        map(str, counts)
    )
