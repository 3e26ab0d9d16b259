import ast

import vknode
from tests.support.agents import ROOT


def test_built_in_providers_use_only_what_an_outside_provider_can():
    imported = {
        alias.name
        for path in (ROOT / "vknode" / "providers").glob("*/*.py")
        if path.parent.name != "cluster"  # which shares vknode's own client and controller
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and node.module.startswith("vknode")
        and not node.module.startswith(f"vknode.providers.{path.parent.name}")
        for alias in node.names
    }
    assert "ContainerRuntime" in imported
    assert imported <= set(vknode.__all__)
