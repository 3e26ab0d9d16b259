"""Kubernetes' `$(VAR)`."""

import re
from collections.abc import Callable, Mapping

REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_LIMIT = 128 * 1024  # what Linux allows one variable or argument


def expand(text: str, variables: Mapping[str, str], spend: Callable[[str], str] = str) -> str:
    """`$$` is `$`. What is unknown or unclosed stays, and a result is not expanded again.

    Each value goes through `spend`. Raises ValueError if the text grows by more than 128 KiB.
    """
    grown = 0

    def substitute(match: re.Match[str]) -> str:
        nonlocal grown
        value = "$" if match[1] is None else variables.get(match[1], match[0])
        if (grown := grown + len(value) - len(match[0])) > _LIMIT:
            raise ValueError(f"expanding $({match[1]}) makes a value longer than 128 KiB")
        return spend(value)

    return REFERENCE.sub(substitute, text)
