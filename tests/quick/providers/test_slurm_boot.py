"""The program that is sent to a login node's Python, whichever version that is."""

import ast
from pathlib import Path

from vknode.providers.slurm import boot


def test_python_3_6_can_parse_it_and_so_say_that_it_is_too_old():
    ast.parse(Path(boot.__file__).read_text(), feature_version=(3, 6))
