import ast
from collections import defaultdict

from tests.support.agents import ROOT


def test_each_class_name_has_one_meaning():
    files_by_name = defaultdict(list)
    for path in (ROOT / "vknode").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                files_by_name[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert "PodRunner" in files_by_name
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
