"""What the `slurm` provider runs in the Slurm cluster. It needs only Python 3.11 there.

The agent copies vknode and its pure-Python libraries into the work directory. On the login node,
`login.py` answers the agent's requests. In each job, `job.py` runs the pod with the pod worker.
The two meet only through the files of `directory.py`, so a job goes on without the others.
"""
