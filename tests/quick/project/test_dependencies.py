import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.support.agents import ROOT

_DISTRIBUTIONS = packages_distributions()


def _normal(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def _imported():
    for path in (ROOT / "vknode").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_every_library_that_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = {*map(_normal, project["dependencies"] + extras["local"] + extras["otel"])}
    # pytest is imported only by the plugin and the conformance kit, which pytest loads.
    names = {name.partition(".")[0] for name in _imported()} - {"vknode", "pytest"}
    libraries = names - sys.stdlib_module_names
    assert "aiohttp" in libraries
    assert {
        name for name in libraries if not declared & {*map(_normal, _DISTRIBUTIONS[name])}
    } == set()
