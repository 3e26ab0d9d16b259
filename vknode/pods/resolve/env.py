"""A container's environment, and `$(VAR)`."""

import re
from collections.abc import Iterator, Mapping

from vknode.kube.objects import Object
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents, Reference

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


def expand(text: str, variables: Mapping[str, str]) -> str:
    """`$$` is `$`. What is unknown or unclosed stays, and a result is not expanded again."""
    return _REFERENCE.sub(
        lambda match: "$" if match[1] is None else variables.get(match[1], match[0]), text
    )


def references(container: Object) -> Iterator[Reference]:
    for source in container.get("envFrom", ()):
        yield _named(source, "Ref")[0]
    for variable in container.get("env", ()):
        if _is_keyed(source := variable.get("valueFrom", {})):
            yield _named(source, "KeyRef")[0]


def environment(
    container: Object, services: Mapping[str, str], contents: Contents, downward: Downward
) -> dict[str, str]:
    env = dict(services)
    for source in container.get("envFrom", ()):
        reference, selector = _named(source, "Ref")
        data = contents.whole(reference, optional=selector.get("optional", False))
        env |= {source.get("prefix", "") + key: _text(value) for key, value in data.items()}
    for variable in container.get("env", ()):
        if not (source := variable.get("valueFrom")):
            env[variable["name"]] = expand(variable.get("value", ""), env)
        elif not _is_keyed(source):
            env[variable["name"]] = downward.value(source, container["name"])
        else:
            reference, selector = _named(source, "KeyRef")
            value = contents.key(
                reference, selector["key"], optional=selector.get("optional", False)
            )
            if value is not None:
                env[variable["name"]] = _text(value)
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
