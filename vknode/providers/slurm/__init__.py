"""A back end that runs each pod as a Slurm job. Start reading in `provider.py`.

The package has three programs, each on a host of its own:

    this folder  the provider, in the agent
    login/       the login helper, which the agent starts over ssh to run Slurm's commands
    job/         the runner, which does a kubelet's work for one pod inside that pod's job

`formats/` has all that these say to each other, and `site/` the tools that the last two share. The
agent copies vknode and its pure-Python libraries into the work directory, which the login node and
the compute nodes share. A job takes its orders and reports its state through files there, so it
goes on without the other two.

In the agent, a pod is checked by `refusals.py`, gets its images from `images.py` and its options of
sbatch from `options.py`, and is submitted. `queue.py` polls the jobs, and `states.py` interprets
them. `sessions.py` serves logs and exec. All of these reach the site through `link.py`.

A site has only Python 3.11 and no pydantic, so the provider is imported only when it is asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vknode.providers.slurm.provider import SlurmProvider
else:

    def __getattr__(name):
        if name != "SlurmProvider":
            raise AttributeError(name)
        return import_module(f"{__name__}.provider").SlurmProvider


__all__ = ["SlurmProvider"]
