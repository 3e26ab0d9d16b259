"""The runner, which does a kubelet's work inside one Slurm job. Start reading in `main.py`.

It runs the pod with the same pod worker as the agent uses for a container runtime. The runtime is
one of `runtimes.py` or `apptainer.py`, and `sessions.py` serves exec and port-forward.
If the pod has several tasks, `step.py` starts them with `srun`, and each is a `task.py`.

`bridge.py`, `enter.py` and `pin.py` are programs of their own. They are run by their paths with
`python -I -S`, so they have no libraries.
"""
