"""YAML as kubectl reads it, with a bound on what a small file can expand to.

An alias repeats a whole value, and aliases of aliases multiply. So a document's size is checked
while its aliases are still shared nodes, before anything walks the result. Kubeconfigs and
vknode's own settings are read with this.
"""

from collections.abc import Iterable
from typing import Any

import yaml
from yaml.composer import Composer

_MAX_REPEATED_TEXT = 16 * 2**20


class BoundedLoader(Composer, yaml.CSafeLoader):
    """This is a loader for `yaml.load`, which then raises YAMLError, ValueError or RecursionError.

    The C parser accepts tabs, as Go's does. The Python composer is used because the C one
    crashes on deep nesting.
    """

    most_values = 1_000_000

    def __init__(self, stream: bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = _expanded(node, self.most_values)
        repeated_text = _text_length(nodes) - _text_length(set(nodes))
        if repeated_text > _MAX_REPEATED_TEXT:
            raise ValueError("its aliases expand to more than 16 MiB of text")
        return super().construct_document(node)

    @classmethod
    def keep_as_typed(cls, *tags: str) -> None:
        """Make this loader read scalars of these kinds, such as `float`, as strings."""
        for tag in tags:
            cls.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: node.value)


# kubectl reads a date, and a lone `=`, as a string.
BoundedLoader.keep_as_typed("timestamp", "value")


def _expanded(root: yaml.Node, most_values: int) -> list[yaml.Node]:
    """List a document's nodes, each as often as it occurs. Raises ValueError for too many."""
    nodes = [root]
    for parent in nodes:  # it grows meanwhile
        if isinstance(parent, yaml.MappingNode):
            for key_and_value in parent.value:
                nodes += key_and_value
        elif isinstance(parent, yaml.SequenceNode):
            nodes += parent.value
        if len(nodes) > most_values:
            raise ValueError("its aliases expand to more than a million values")
    return nodes


def _text_length(nodes: Iterable[yaml.Node]) -> int:
    return sum(len(node.value) for node in nodes if isinstance(node, yaml.ScalarNode))
