"""Waiting for a leader, in a test of a deployment.

This is `vknode leader` as a function. Both leave the finding to `node/leader.py`.
"""

from pathlib import Path

import anyio


def wait_for_leader(
    node_name: str,
    namespace: str,
    *,
    selector: str | None = None,
    timeout: float = 30,
    kubeconfig: Path | None = None,
    context: str | None = None,
) -> str:
    """Block until the node's leader lease is seen to be renewed, and return the holder's pod name.

    With a label `selector`, the holder must also be one of the pods that match it and are not
    being deleted. Raises FatalError on a timeout, saying what was last seen.
    """
    from vknode.node.leader import find_leader  # too slow an import for every run of pytest

    return anyio.run(find_leader, node_name, namespace, selector, timeout, kubeconfig, context)
