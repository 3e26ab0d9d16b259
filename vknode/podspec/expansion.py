"""Expanding Kubernetes' `$(VAR)` in a container's command, arguments and variables.

`pods/resolve/` decides which variables each text may refer to.
"""

import re
from collections.abc import Callable, Mapping

REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
"""This matches the escape `$$`, or a reference `$(NAME)` with the name as its only group."""

_GROWTH_LIMIT = 128 * 1024  # what Linux allows one variable or argument


def expand(text: str, variables: Mapping[str, str], spend: Callable[[str], str] = str) -> str:
    """Return the text with each `$(NAME)` replaced by its value, and each `$$` by `$`.

    A reference that is unknown or unclosed stays as it is, and a value is not expanded again.
    Each replacement goes through `spend`, which lets the caller count it against a budget.
    Raises ValueError if the text grows by more than 128 KiB.
    """
    growth = 0

    def substitute(match: re.Match[str]) -> str:
        nonlocal growth
        reference = match[0]
        name = match[1]
        value = "$" if name is None else variables.get(name, reference)
        growth += len(value) - len(reference)
        if growth > _GROWTH_LIMIT:
            raise ValueError(f"expanding $({name}) makes a value longer than 128 KiB")
        return spend(value)

    return REFERENCE.sub(substitute, text)


def file_placeholder(position: int) -> str:
    """Return what stands for the `fileKeyRef` at this position of a container's `env`."""
    return f"\x1evknode-env-file-{position}\x1e"
