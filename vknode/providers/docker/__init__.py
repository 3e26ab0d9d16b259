"""A back end that runs images on Docker or podman, both of which are called the engine here.

Start with `provider.py`. It reaches the engine through `containers.py` and `engine.py`. The other
modules each serve one of its methods:

    refusal         admission.py
    pull            pulls.py, with images.py, pull_records.py and client_config.py
    start           specs.py, security.py, accounts.py and mounts.py say what to create;
                    sub_paths.py and host_paths.py keep links out of what is mounted
    logs            logs.py
    exec, attach    sessions.py
    port_forward    forwarding.py
    stats           usage.py; locked.py measures volumes that the agent may not read
"""

from vknode.providers.docker.provider import DockerProvider

__all__ = ["DockerProvider"]
