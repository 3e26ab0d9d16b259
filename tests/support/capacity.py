"""This is a provider that enforces its capacity, with a short way to write pods for it."""

from tests.support.space import container
from vknode import MockProvider


class Bounded(MockProvider):
    enforces_capacity = True


def asking(**requests):
    return [container(resources={"requests": requests, "limits": requests})]
