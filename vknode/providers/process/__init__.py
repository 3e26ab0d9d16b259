"""The `process` provider, which runs each container's command on the agent's own host.

Start with `provider.py`. `config.py` has its settings, `admission.py` what it refuses,
`networks.py` which network a pod gets, and `descendants.py` what needs psutil. The running itself
is in `vknode/host/`, which Slurm shares.
"""

from vknode.providers.process.provider import ProcessProvider

__all__ = ["ProcessProvider"]
