"""kubernetes_asyncio's transport, imported without its models, which take 35 MiB and half a second.

The library's two outer packages import every model. So they are registered without being run, and
each runs when anybody first asks it for a name. A provider can import the library as usual.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any


def _defer(name: str) -> None:
    if name in sys.modules or not (spec := find_spec(name)) or not (loader := spec.loader):
        return
    package = sys.modules[name] = module_from_spec(spec)

    def run() -> Any:
        del package.__getattr__, package.__dir__
        loader.exec_module(package)
        return package

    vars(package).update(__getattr__=lambda key: getattr(run(), key), __dir__=lambda: dir(run()))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)


_defer("kubernetes_asyncio")
_defer("kubernetes_asyncio.client")
RESTClientObject: Any = import_module("kubernetes_asyncio.client.rest").RESTClientObject
