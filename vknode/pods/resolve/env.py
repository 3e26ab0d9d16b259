"""This module builds a container's environment, and expands `$(VAR)`. It does no I/O.

`references` tells the resolver which objects to read, and `environment` then uses what was read.
A small manifest can ask for a vast amount of text, by naming one large object or variable many
times, so all such text is charged to a `Budget`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vknode.kube.objects import Object
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents, Reference, Unresolvable
from vknode.podspec import expansion

POD_LIMIT = 16 * 2**20
"""A pod's containers share a budget of this many characters equally."""


@dataclass
class Budget:
    """This counts how many more characters one container may get from references and `$(VAR)`."""

    left: int = POD_LIMIT

    def spend(self, text: str) -> str:
        """Charge for a text, and return it. Raises Unresolvable if the budget is used up."""
        self.left -= len(text)
        if self.left < 0:
            raise Unresolvable("the pod's variables, commands and arguments exceed 16 MiB in all")
        return text


def expand(text: str, variables: Mapping[str, str], budget: Budget | None = None) -> str:
    """Replace each `$(VAR)` in a text. Raises Unresolvable if the result is too long."""
    try:
        if budget:
            return expansion.expand(text, variables, budget.spend)
        return expansion.expand(text, variables)
    except ValueError as error:
        raise Unresolvable(str(error)) from error


def unset_variables(text: str, variables: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that a text refers to, and that are empty or unknown."""
    names = expansion.REFERENCE.findall(text)  # the escape `$$` gives an empty name
    return [name for name in names if name and not variables.get(name)]


def references(container: Object) -> Iterator[Reference]:
    """Yield the ConfigMaps and Secrets that a container's variables come from."""
    for source in container.get("envFrom", ()):
        reference, _ = _whole_object_selector(source)
        yield reference
    for variable in container.get("env", ()):
        source = variable.get("valueFrom", {})
        if _selects_key(source):
            reference, _ = _key_selector(source)
            yield reference


def environment(
    container: Object,
    services: Mapping[str, str],
    contents: Contents,
    downward: Downward,
    budget: Budget,
    *,
    reads_files: bool,
) -> dict[str, str]:
    """Return a container's variables. Raises Unresolvable.

    Those of Services come first, then `envFrom`, and then `env`. A later one replaces an earlier
    one of the same name, and `$(VAR)` sees only what came before it. If the back end `reads_files`,
    a `fileKeyRef` gives a placeholder.
    """
    variables = dict(services)
    for source in container.get("envFrom", ()):
        variables |= _variables_of_object(source, contents, budget)
    for position, variable in enumerate(container.get("env", ())):
        name = variable["name"]
        source = variable.get("valueFrom")
        if not source:
            variables[name] = expand(variable.get("value", ""), variables, budget)
        elif reads_files and "fileKeyRef" in source:
            placeholder = expansion.file_placeholder(position)
            if name in variables:  # that value stays if the file lacks an optional key
                variables[placeholder] = variables[name]
            variables[name] = placeholder
        elif _selects_key(source):
            value = _value_of_key(source, contents)
            if value is not None:
                variables[name] = budget.spend(value)
        else:
            variables[name] = budget.spend(downward.value(source, container["name"]))
    return variables


def _variables_of_object(source: Object, contents: Contents, budget: Budget) -> dict[str, str]:
    """Return the variables that one entry of `envFrom` gives."""
    reference, selector = _whole_object_selector(source)
    data = contents.whole(reference, optional=selector.get("optional", False))
    prefix = source.get("prefix", "")
    variables = {}
    for key, value in data.items():
        name = budget.spend(prefix + key)
        variables[name] = budget.spend(_text(value))
    return variables


def _value_of_key(source: Object, contents: Contents) -> str | None:
    """Return the value that a `valueFrom` selects, or None if that is optional and missing."""
    reference, selector = _key_selector(source)
    value = contents.key(reference, selector["key"], optional=selector.get("optional", False))
    return None if value is None else _text(value)


def _selects_key(source: Object) -> bool:
    return "configMapKeyRef" in source or "secretKeyRef" in source


def _whole_object_selector(source: Object) -> tuple[Reference, Object]:
    return _selector(source, "secretRef", "configMapRef")


def _key_selector(source: Object) -> tuple[Reference, Object]:
    return _selector(source, "secretKeyRef", "configMapKeyRef")


def _selector(source: Object, secret_field: str, config_map_field: str) -> tuple[Reference, Object]:
    """Return the object that a source names under one of two fields, and that field's value."""
    selector = source.get(secret_field)
    if selector is not None:
        return Reference("secret", selector.get("name", "")), selector
    selector = source[config_map_field]
    return Reference("configMap", selector.get("name", "")), selector


def _text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")  # so that a process gets the very bytes
