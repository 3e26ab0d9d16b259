"""kubernetes_asyncio's transport, imported without its models, which take 35 MiB and half a second.

The library's two outer packages import every model. So they are registered without being run, and
each runs when anybody first asks it for a name. A provider can import the library as usual.
`pool.py` builds on the one class that this module gets.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


def _defer(name: str) -> None:
    """Register a package so that its modules can be imported, but do not run its `__init__` yet."""
    if name in sys.modules:
        return
    spec = find_spec(name)
    if spec is None or spec.loader is None:
        return
    loader = spec.loader
    package = module_from_spec(spec)
    sys.modules[name] = package

    def run_package() -> ModuleType:
        del vars(package)["__getattr__"]
        del vars(package)["__dir__"]
        loader.exec_module(package)
        return package

    def get_attribute(attribute: str) -> Any:
        return getattr(run_package(), attribute)

    def list_attributes() -> list[str]:
        return dir(run_package())

    vars(package).update(__getattr__=get_attribute, __dir__=list_attributes)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)  # as an import would


_defer("kubernetes_asyncio")
_defer("kubernetes_asyncio.client")
RESTClientObject: Any = import_module("kubernetes_asyncio.client.rest").RESTClientObject
