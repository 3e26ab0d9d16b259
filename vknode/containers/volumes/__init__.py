"""This package keeps pods' volumes on the agent's own host, for a runtime with `local_volumes`.

Start with `local.py`, which gives each mount of a container a path on the host. `pod_directory.py`
has the layout of one pod's directory, and leaves each kind of volume to a module of its own:

    files.py                      ConfigMaps, Secrets, and the other volumes that hold files
    host_paths.py                 hostPath volumes, and the local volumes of claims
    tmpfs.py, shared_memory.py    the two ways to keep a volume in memory

`etc.py` writes a pod's `hosts` and `resolv.conf`, and `limits.py` watches the use of the disk.
"""
