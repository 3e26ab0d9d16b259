import ast

import vknode
import vknode.testing
from tests.support.agents import ROOT


def test_the_example_providers_use_only_public_names():
    public = {
        f"{module.__name__}.{name}"
        for module in (vknode, vknode.testing)
        for name in module.__all__
    }
    imported = {
        f"{node.module}.{alias.name}"
        for path in (ROOT / "docs" / "examples").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vknode")
        for alias in node.names
    }
    assert "vknode.ContainerRuntime" in imported
    assert imported <= public
