"""The scenarios, the deliberate differences and their page agree. No lab is needed."""

import ast
import fnmatch
import re
from collections import Counter
from itertools import product

from tests.kubelet.differences import DIFFERENCES, NOT_ON_SLURM, ON_THE_MOCK, applies
from tests.kubelet.results import flaws
from tests.kubelet.scenario import ALL, DOCKER, KUBELET_ONLY, LOCAL, MOCK, load_scenarios
from tests.support.agents import ROOT

SCENARIOS = {scenario.id: scenario for scenario in load_scenarios()}


def test_scenarios_have_different_names():
    assert len(SCENARIOS) == len(load_scenarios())


def test_every_scenario_says_what_the_kubelet_must_show():
    assert [name for name, scenario in SCENARIOS.items() if not scenario.shows] == []


def test_an_empty_observation_is_no_reference():
    empty = {"observation": {}, "error": None}
    assert [name for name, scenario in SCENARIOS.items() if not flaws(scenario, empty)] == []


def test_every_function_of_a_scenario_file_is_declared_or_used():
    """A scenario that lacks its decorator would never run."""
    declared = {(scenario.source, scenario.name) for scenario in SCENARIOS.values()}
    forgotten = []
    for path in (ROOT / "tests/kubelet/scenarios").glob("*.py"):
        module = ast.parse(path.read_text())
        used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
        functions = [node.name for node in module.body if isinstance(node, ast.FunctionDef)]
        unused = [name for name in functions if name not in used]
        forgotten += [f"{path.stem}-{name}" for name in unused if (path, name) not in declared]
    assert forgotten == []


def test_what_runs_on_slurm_runs_on_process_and_that_runs_on_docker():
    """The docs count them so, and only `NOT_ON_SLURM` may say why one is left out there."""
    allowed = (ALL, LOCAL, DOCKER, MOCK, KUBELET_ONLY)
    assert [name for name, scenario in SCENARIOS.items() if scenario.on not in allowed] == []


def test_every_pattern_of_what_is_left_out_on_slurm_leaves_something_out():
    otherwise_run = [name for name, scenario in SCENARIOS.items() if "slurm" in scenario.on]
    patterns = " ".join(NOT_ON_SLURM.values()).split()
    assert [pattern for pattern in patterns if not fnmatch.filter(otherwise_run, pattern)] == []


def test_every_pattern_of_what_runs_on_the_mock_picks_something():
    patterns = ON_THE_MOCK.split()
    assert [pattern for pattern in patterns if not fnmatch.filter(SCENARIOS, pattern)] == []


def test_no_two_differences_claim_one_scenario_on_one_provider():
    """The second would hide that the first is no longer true."""
    claims = Counter()
    for difference in DIFFERENCES:
        claims.update(product(difference.on, difference.instead))
    assert [claim for claim, count in claims.items() if count > 1] == []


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


def test_the_docs_leave_out_nothing_more_on_slurm():
    page = (ROOT / "docs/kubelet-parity.md").read_text()
    section = re.search(r"## On Slurm\n(.*?)\n## ", page, re.S)[1]
    assert re.findall(r"^- (.*)", section, re.M) == list(NOT_ON_SLURM)


def test_the_docs_say_what_is_left_out_on_slurm_and_how_many_run():
    page = (ROOT / "docs/kubelet-parity.md").read_text()
    assert [why for why in NOT_ON_SLURM if f"- {why}\n" not in page] == []
    counts = [sum(applies(node, scenario) for scenario in SCENARIOS.values()) for node in ALL]
    assert re.findall(r"(\d+)\s(?:scenarios for|also apply to|to) `", page) == list(
        map(str, counts)
    )
