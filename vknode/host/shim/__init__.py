"""The shim: the program that is the parent of one container's processes.

Start with `main.py`, which has its protocol and its loop. `command.py` starts each command, and
confines it with `namespaces.py`, `memory.py` and `seccomp.py`. `layout.py` arranges the files of a
sandbox, `network.py` joins a pod's own network, and `status_file.py` records how the container
began and ended.

A shim starts for every container, in a Python that has no site packages. So these modules import
only the standard library, each other and `system/trees.py`, and nothing that is slow to load.
"""
