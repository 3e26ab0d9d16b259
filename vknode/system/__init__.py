"""This package has what vknode needs of the operating system. It knows nothing of Kubernetes.

Each module can be read alone:

    clock.py              the wall clock and the event loop's
    connections.py        accepting connections within a budget of descriptors
    disks.py              measuring directories and disks
    files.py              writing a file in one step
    pki.py                keys and certificates
    state_directory.py    the ownership and the lock of a provider's directory
    trees.py              removing directories, and listing mounts
    yaml_loader.py        reading YAML as kubectl does
"""
