"""A back end that runs nothing, for tests, demonstrations and benchmarks.

Start with `provider.py`. A pod's annotations and the config's rules give it a behaviour
(`behaviour.py`). The behaviour gives each attempt at a container a script (`script.py`), and the
script and the time give the container's state (`container.py`). `nodes.py` simulates the node, and
`faults.py` has the mistakes for which no kubelet would run a pod.
"""

from vknode.providers.mock.provider import MockProvider

__all__ = ["MockProvider"]
