"""This package runs containers as processes of a host, for `process` and for Slurm's jobs.

Each container has a directory and a shim: a small program that is the parent of its processes, and
that outlives the agent. Start with `runtime.py`, the ContainerRuntime that drives the shims.

    container.py, status.py, logs.py, pipes.py    talk to a shim, and read what it writes
    shim_config.py, security_context.py           say what a shim is to run, and as whom
    sandbox.py, pause.py, host_view.py            say which files and namespaces a container gets
    listeners.py, sockets.py, marks.py            find a pod's ports and processes on the host
    shim/                                         is the shim itself
    network/                                      gives a pod a network of its own

This runs on Slurm's compute nodes too, so it imports neither pydantic, aiohttp nor psutil.
"""
