"""What makes one task's container differ from the pod's main container. This does no I/O.

A task gets its place among the others in the variables that PyTorch and torchrun read, and what
`srun` has set up for MPI. `task.py` is the caller.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vknode.contract.pod import Container, Mount, Pod
from vknode.podspec.expansion import expand
from vknode.providers.slurm.formats.step_files import StepPlan

_FOR_MPI = re.compile("(SLURM_(?!JWT$|CONF)|(PMI|PMIX|OMPI|PALS|SLINGSHOT)_)")
"""A task gets the step's variables that this matches. SLURM_JWT is the user's credential."""
_ACROSS_NAMESPACES = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_smsc": "^cma",
    "PMIX_MCA_gds": "hash",
    "UCX_POSIX_USE_PROC_LINK": "n",
    "UCX_TLS": "^cma,sysv",
}
"""Each task has namespaces of its own. So those of one node must meet in /dev/shm, and not read
each other's memory or descriptors. PMIx must not rely on files in the host's /tmp."""
_DIRECTORIES_FOR_MPI = ("PMIX_SERVER_TMPDIR", "PALS_SPOOL_DIR")
"""These variables name directories of the host that MPI opens as it starts."""


def pod_of_task(
    pod: Pod, plan: StepPlan, mounts: Sequence[Mount], of_step: Mapping[str, str]
) -> Pod:
    """Return the pod as one task runs it. `of_step` has the variables that `srun` gave the task.

    A task has its node's host name, by which MPI and NCCL tell who shares a node. Raises
    ValueError if its command grows too long.
    """
    (main,) = pod.containers
    variables = _for_mpi(of_step) | _for_pytorch(main, plan, of_step) | dict(main.env)
    task = replace(
        main,
        command=[expand(word, variables) for word in main.manifest.get("command", ())],
        args=[expand(word, variables) for word in main.manifest.get("args", ())],
        env=variables,
        mounts=[*mounts, *_mounts_for_mpi(of_step)],
    )
    return replace(pod, containers=[task], hostname="")


def _for_mpi(of_step: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for MPI. What `setup` or the site has set beats our defaults."""
    variables = {name: of_step.get(name, value) for name, value in _ACROSS_NAMESPACES.items()}
    if "native" in of_step.get("PMIX_SECURITY_MODE", "").split(","):
        variables["PMIX_MCA_psec"] = "native"  # an image has no way to the host's munge
    return variables | {name: value for name, value in of_step.items() if _FOR_MPI.match(name)}


def _mounts_for_mpi(of_step: Mapping[str, str]) -> list[Mount]:
    paths = [Path(of_step[name]) for name in _DIRECTORIES_FOR_MPI if of_step.get(name)]
    return [Mount(volume="", path=str(path), local_path=path) for path in paths]


def _for_pytorch(main: Container, plan: StepPlan, of_step: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of PyTorch and torchrun. To torchrun, each task is one node."""
    address = main.env.get("MASTER_ADDR", plan.master_address)
    port = main.env.get("MASTER_PORT", str(plan.master_port))
    variables = {
        "RANK": of_step["SLURM_PROCID"],
        "WORLD_SIZE": of_step["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": of_step["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(plan.per_node),
        "GROUP_RANK": of_step["SLURM_NODEID"],
        "GROUP_WORLD_SIZE": of_step["SLURM_STEP_NUM_NODES"],
        "NODE_RANK": of_step["SLURM_NODEID"],
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "PET_NNODES": of_step["SLURM_STEP_NUM_TASKS"],
        "PET_NODE_RANK": of_step["SLURM_PROCID"],
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
    }
    gpus = sum(count for name, count in main.limits.items() if name.endswith("/gpu"))
    if gpus:
        variables["PET_NPROC_PER_NODE"] = str(int(gpus))
    return variables
