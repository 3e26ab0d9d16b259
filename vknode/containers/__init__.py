"""The `PodRunner` of a `ContainerRuntime`, a back end that can only start and stop one container.

Start at `runner.py`, which keeps one `PodWorker` for each pod. The worker (`pod_worker.py`) is the
only writer of its pod's containers, and the rest of the package serves it:

- `state.py` has the stages of one container, and `transitions.py` moves it between them.
- `pod_containers.py` holds all of a pod's containers, and `decide.py` says whose turn it is.
- `adoption.py` rebuilds them under a new agent, and `events.py` says which Events a change makes.
- `start.py` has the steps of one start, and `runtime_client.py` the calls of the runtime.
- `probes/` and `volumes/` carry out probes and hooks, and keep volumes on this host.

This package also runs inside Slurm jobs, so it must not import pydantic or the Kubernetes client.
"""
