"""Each public name has its own entry in the docs' tables, and each entry agrees with the code."""

import inspect
import re
from dataclasses import dataclass

import pytest
from prometheus_client import Counter
from prometheus_client.metrics import MetricWrapperBase

import vknode
import vknode.testing
from tests.support.agents import ROOT
from tests.support.public_names import SPECIAL, members, parameters
from vknode import ContainerRuntime, Ended, Guards, Provider, Running, Waiting
from vknode.telemetry import metrics
from vknode.testing import plugin

PUBLIC = {
    name: getattr(module, name) for module in (vknode, vknode.testing) for name in module.__all__
}
FIXTURES = {name for name in vars(plugin) if "pytest_fixture" in repr(getattr(plugin, name))}

# These are the titles of the first columns.
NAME_TABLES = {"Name", "Helper", "Record"}
MEMBER_TABLES = {
    Provider: {"Method", "Attribute", "Only in `Provider`"},
    ContainerRuntime: {"Method", "Attribute", "Only in `ContainerRuntime`"},
}

# The attributes of these are not public.
OPAQUE = (vknode.Settings, vknode.MockProvider)
CLASSES_WITH_A_ROW = [
    name
    for name, value in PUBLIC.items()
    if inspect.isclass(value) and value not in (*OPAQUE, *MEMBER_TABLES)
]


@dataclass(frozen=True)
class Row:
    table: str
    """This is the title of the table's first column."""
    cells: dict[str, str]

    @property
    def entries(self):
        """These are the names or signatures that the row is about."""
        return code_in(self.cells[self.table])

    @property
    def description(self):
        return " ".join(cell for title, cell in self.cells.items() if title != self.table)


def rows_of(page, tables):
    rows = []
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs" / page).read_text(), re.M):
        titles, _, *lines = map(cells_of, table.splitlines())
        if titles[0] in tables:
            rows += [Row(titles[0], dict(zip(titles, line, strict=True))) for line in lines]
    return rows


def cells_of(line):
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


def code_in(text):
    return re.findall(r"`(?:await )?([^`]+)`", text)


def defaults_in(cell, cls):
    """Return the defaults in a cell for that class. "1; 2 in a `Name`" gives a class its own."""
    usual, _, exception = cell.replace("`", "").partition("; ")
    special, _, owner = exception.partition(" in a ")
    return (special if owner == cls.__name__ else usual).split(", ")


def name_in(entry):
    return re.split(r"\(| =", entry)[0]


def member_names(cls):
    return {name_in(member) for member in members(cls)} - SPECIAL


def spelled(name, function):
    """Return the function's signature as the docs write it."""
    without_self = re.sub(r"^\(self(, )?", "(", parameters(function))
    return name + without_self.replace("'", '"')


def expected_entries(cls):
    """Return the signature of each method of the class, and the name of each other member."""
    entries = set()
    for name in member_names(cls):
        value = inspect.getattr_static(cls, name, None)
        entries.add(spelled(name, value) if inspect.isfunction(value) else name)
    return entries


def row_of(name):
    rows = rows_of("reference.md", NAME_TABLES)
    (row,) = (row for row in rows if name in map(name_in, row.entries))
    return row


def mentioned_for(cls):
    """Return the code in the class's row. The states' common fields stand in the first of them."""
    text = row_of(cls.__name__).description
    if cls in (Running, Ended):
        text += row_of(Waiting.__name__).description.partition("the common ones:")[2]
    return code_in(text)


def test_every_public_name_has_one_row_and_no_other_name_has_any():
    rows = rows_of("reference.md", NAME_TABLES)
    documented = [name_in(entry) for row in rows for entry in row.entries]
    with_tables = {cls.__name__ for cls in MEMBER_TABLES}
    assert sorted(documented) == sorted(PUBLIC.keys() - with_tables | FIXTURES)


def test_functions_and_constructors_have_their_signatures():
    expected = set()
    for name, value in PUBLIC.items():
        if inspect.isfunction(value):
            expected.add(spelled(name, value))
        elif name in CLASSES_WITH_A_ROW and "__init__" in map(name_in, members(value)):
            expected.add(spelled(name, value.__init__))
    documented = {entry for row in rows_of("reference.md", NAME_TABLES) for entry in row.entries}
    assert expected - documented == set()


@pytest.mark.parametrize("name", CLASSES_WITH_A_ROW)
def test_the_row_of_a_class_has_each_of_its_members(name):
    cls = PUBLIC[name]
    config_keys = getattr(cls, "model_fields", {})  # another page has those of Guards
    mentioned = mentioned_for(cls)
    names = map(name_in, mentioned)  # a field that holds a function is shown with its parameters
    assert expected_entries(cls) - {*mentioned, *names, *config_keys} == set()


def test_the_row_of_a_record_has_no_field_that_the_record_lacks():
    for row in rows_of("reference.md", {"Record"}):
        (name,) = row.entries
        without_remarks = re.sub(r" \((?:`[^`]*`|[^`)])*\)", "", row.description)
        known = expected_entries(PUBLIC[name]) if name in CLASSES_WITH_A_ROW else set()
        assert set(code_in(without_remarks)) - known == set(), name


@pytest.mark.parametrize("cls", MEMBER_TABLES)
def test_each_member_of_a_provider_has_one_row_with_its_signature(cls):
    rows = rows_of("reference.md", MEMBER_TABLES[cls])
    documented = [entry for row in rows for entry in row.entries]
    assert sorted(documented) == sorted(expected_entries(cls))


@pytest.mark.parametrize("cls", MEMBER_TABLES)
def test_each_attribute_of_a_provider_has_its_default(cls):
    documented = {}
    for row in rows_of("reference.md", MEMBER_TABLES[cls]):
        if "Default" in row.cells:
            defaults = defaults_in(row.cells["Default"], cls)
            documented |= dict(zip(row.entries, defaults, strict=True))
    expected = dict(member.split(" = ") for member in members(cls) if " = " in member)
    assert {name: documented.get(name) for name in expected} == expected


def test_each_key_of_the_guards_has_a_row():
    page = (ROOT / "docs/built-in-providers.md").read_text()
    first_cells = re.findall(r"^\|([^|]*)\|", page, re.M)
    keys = {field.alias or name for name, field in Guards.model_fields.items()}
    assert keys - set(code_in(" ".join(first_cells))) == set()


def test_each_metric_has_a_row_with_its_labels():
    expected = []
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            suffix = "_total" if isinstance(metric, Counter) else ""
            expected.append((metric._name + suffix, list(metric._labelnames)))
    rows = rows_of("monitoring.md", {"Metric"})
    documented = [(name, code_in(row.cells["Labels"])) for row in rows for name in row.entries]
    assert sorted(documented) == sorted(expected)
