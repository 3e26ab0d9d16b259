"""A back end that runs nothing."""

from vknode.providers.mock.provider import MockProvider

__all__ = ["MockProvider"]
