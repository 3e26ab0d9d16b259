"""YAML as kubectl reads it, with a bound on what a small file can expand to."""

from itertools import chain
from typing import Any

import yaml
from yaml.composer import Composer

_MAX_VALUES = 1_000_000


class Loader(Composer, yaml.CSafeLoader):
    """Raises YAMLError, ValueError or RecursionError.

    The C parser accepts tabs, as Go's does. The Python composer is used because the C one
    crashes on deep nesting.
    """

    def __init__(self, stream: bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [node]
        for parent in nodes:
            if isinstance(parent, yaml.MappingNode):
                nodes += chain.from_iterable(parent.value)
            elif isinstance(parent, yaml.SequenceNode):
                nodes += parent.value
            if len(nodes) > _MAX_VALUES:
                raise ValueError("its aliases expand to more than a million values")
        return super().construct_document(node)

    @classmethod
    def keep_as_typed(cls, *tags: str) -> None:
        """Read scalars of these kinds, such as `float`, as strings."""
        for tag in tags:
            cls.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: node.value)


Loader.keep_as_typed("timestamp", "value")
