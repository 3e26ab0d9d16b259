"""A back end that runs each container's command on the host."""

from vknode.providers.process.provider import ProcessProvider

__all__ = ["ProcessProvider"]
