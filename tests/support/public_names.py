"""These list the public names of Python, as `tests/public_api.txt` spells them."""

import dataclasses
import inspect

import vknode
import vknode.testing

SPECIAL = {"__init__", "__aiter__", "__enter__"}


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def default_of(cls, name):
    """As text, if it is a plain value."""
    value = inspect.getattr_static(cls, name, dataclasses.MISSING)
    if field := getattr(cls, "__dataclass_fields__", {}).get(name):
        value = field.default
    return f" = {value!r}" if isinstance(value, str | float | int | tuple | None) else ""


def members(cls):
    ours = (base for base in cls.__mro__ if base.__module__.startswith("vknode"))
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in names - {"model_config"}:
        made_by_hand = name in SPECIAL and not dataclasses.is_dataclass(cls)
        if made_by_hand or not name.startswith(("_", "test_")):
            value = inspect.getattr_static(cls, name, None)
            yield name + (parameters(value) if inspect.isfunction(value) else default_of(cls, name))


def python_names():
    for module in (vknode, vknode.testing):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name + (parameters(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value) and value not in (vknode.Settings, vknode.MockProvider):
                yield from (f"{name}.{member}" for member in members(value))
