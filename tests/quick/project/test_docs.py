"""The docs' links, quotations and flags are real. tests/slow runs their commands."""

import re

import pytest

from tests.support.agents import ROOT
from tests.support.docs import blocks
from vknode import Settings
from vknode.cli.flags import FlagParser
from vknode.dev.settings import DevSettings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name})" not in PAGES[0].read_text()
    ] == []


@pytest.mark.parametrize(
    ("heading", "files"),
    [("A `Provider`: background jobs", "jobs.py"), ("A back end behind an HTTP API", "*farm.py")],
)
def test_the_tutorial_quotes_its_examples_as_they_are(heading, files):
    source = "".join(path.read_text() for path in (ROOT / "docs/examples").glob(files))
    quotes = blocks("docs/providers.md", heading, "python")
    found = [" ".join(quote.split()) in " ".join(source.split()) for quote in quotes]
    assert found == [True] * 4


def test_the_readmes_operator_is_the_one_that_the_manuals_tests_run():
    heading = "An operator, from its local build"
    for language in ("yaml", "sh"):
        tested = "".join(blocks("docs/simulating.md", heading, language))
        assert [text for text in blocks("README.md", heading, language) if text not in tested] == []


def test_every_vknode_command_has_only_real_flags():
    text = "\n".join(page.read_text() for page in PAGES)
    commands = re.findall(r"^(?:\$ )?vknode (run|dev|doctor) (.*?)(?: -- .*)?$", text, re.M)
    assert len(commands) > 10
    for command, flags in commands:
        if flags.startswith("-- "):
            continue
        model = DevSettings if command == "dev" else Settings
        assert FlagParser(command, "", model).read(flags.split())
