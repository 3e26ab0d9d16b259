"""A container's environment, and `$(VAR)`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vknode.contract import expansion
from vknode.kube.objects import Object
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.sources import Contents, Reference, Unresolvable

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
    try:
        return expansion.expand(text, variables, budget.spend if budget else str)
    except ValueError as error:
        raise Unresolvable(str(error)) from error


def unset_variables(text: str, variables: Mapping[str, str]) -> list[str]:
    """Those that `text` refers to, and that are empty or unknown."""
    names = expansion.REFERENCE.findall(text)
    return [name for name in names if name and not variables.get(name)]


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
