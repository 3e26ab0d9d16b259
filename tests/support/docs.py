"""The examples in the docs, so that tests run what readers see."""

import re

from tests.support.agents import ROOT


def blocks(page, heading, language):
    section = (ROOT / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.S)


def block(page, heading, language):
    return blocks(page, heading, language)[0]


def transcript(page, heading):
    """A section's first command, whose further lines are indented, and what it prints."""
    return re.fullmatch(r"\$ (.*?\n)(\S.*)", block(page, heading, "console"), re.S).groups()


def script(page, heading, containing):
    """Returns the commands of the section's one console block that has the text `containing`."""
    (found,) = (text for text in blocks(page, heading, "console") if containing in text)
    return re.sub(r"^\$ ", "", found, flags=re.M)
