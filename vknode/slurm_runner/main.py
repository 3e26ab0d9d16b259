"""What runs on a compute node, in the job's directory: `job` or `connect`."""

import sys


def main() -> None:
    if sys.argv[1] == "connect":
        from vknode.slurm_runner.sessions import bridge

        bridge()
    else:
        from vknode.slurm_runner.job import run_job

        sys.exit(run_job())
