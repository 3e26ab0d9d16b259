"""A back end that runs each container's command on the host.

`runtime.py` and what it imports also run in Slurm jobs, where there is neither pydantic nor psutil.
So the provider itself is imported only when it is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vknode.providers.process.provider import ProcessProvider
else:

    def __getattr__(name):
        if name != "ProcessProvider":
            raise AttributeError(name)
        return import_module(f"{__name__}.provider").ProcessProvider


__all__ = ["ProcessProvider"]
