"""A container's environment, and `$(VAR)`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vknode.kube.objects import Object
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents, Reference, Unresolvable

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_VALUE_LIMIT = 128 * 1024  # what Linux allows one variable or argument
POD_LIMIT = 16 * 2**20


@dataclass
class Budget:
    """How many more characters one container may get from references and from `$(VAR)`."""

    left: int = POD_LIMIT

    def spend(self, text: str) -> str:
        self.left -= len(text)
        if self.left < 0:
            raise Unresolvable("the pod's variables, commands and arguments exceed 16 MiB in all")
        return text


def expand(text: str, variables: Mapping[str, str], budget: Budget | None = None) -> str:
    """`$$` is `$`. What is unknown or unclosed stays, and a result is not expanded again."""
    grown = 0

    def substitute(match: re.Match[str]) -> str:
        nonlocal grown
        value = "$" if match[1] is None else variables.get(match[1], match[0])
        if (grown := grown + len(value) - len(match[0])) > _VALUE_LIMIT:
            raise Unresolvable(f"expanding $({match[1]}) makes a value longer than 128 KiB")
        return budget.spend(value) if budget else value

    return _REFERENCE.sub(substitute, text)


def references(container: Object) -> Iterator[Reference]:
    for source in container.get("envFrom", ()):
        yield _named(source, "Ref")[0]
    for variable in container.get("env", ()):
        if _is_keyed(source := variable.get("valueFrom", {})):
            yield _named(source, "KeyRef")[0]


def environment(
    container: Object,
    services: Mapping[str, str],
    contents: Contents,
    downward: Downward,
    budget: Budget,
) -> dict[str, str]:
    env = dict(services)
    for source in container.get("envFrom", ()):
        reference, selector = _named(source, "Ref")
        data = contents.whole(reference, optional=selector.get("optional", False))
        prefix = source.get("prefix", "")
        env |= {budget.spend(prefix + k): budget.spend(_text(v)) for k, v in data.items()}
    for variable in container.get("env", ()):
        if not (source := variable.get("valueFrom")):
            env[variable["name"]] = expand(variable.get("value", ""), env, budget)
        elif not _is_keyed(source):
            env[variable["name"]] = budget.spend(downward.value(source, container["name"]))
        else:
            reference, selector = _named(source, "KeyRef")
            value = contents.key(
                reference, selector["key"], optional=selector.get("optional", False)
            )
            if value is not None:
                env[variable["name"]] = budget.spend(_text(value))
    return env


def _is_keyed(source: Object) -> bool:
    return "configMapKeyRef" in source or "secretKeyRef" in source


def _named(source: Object, suffix: str) -> tuple[Reference, Object]:
    if (selector := source.get(f"secret{suffix}")) is not None:
        return Reference("secret", selector.get("name", "")), selector
    selector = source[f"configMap{suffix}"]
    return Reference("configMap", selector.get("name", "")), selector


def _text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")  # so that a process gets the very bytes
