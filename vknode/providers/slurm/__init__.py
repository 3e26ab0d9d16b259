"""A back end that runs each pod as a Slurm job."""

from vknode.providers.slurm.provider import SlurmProvider

__all__ = ["SlurmProvider"]
