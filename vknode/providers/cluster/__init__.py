"""A back end that shows another Kubernetes cluster, called the remote, as one node.

Start with `provider.py`. The other modules fall into four groups:

    what is sent       outbound.py makes the remote pod, with platforms.py and records.py;
                       losses.py checks what the remote has kept of it
    what goes along    namespaces.py; mirror.py copies ConfigMaps and Secrets, with kinds.py and
                       references.py
    what comes back    remote.py watches; inbound.py and added.py read a pod's state; events.py;
                       capacity.py and quotas.py size the node
    what users reach   relay.py for logs, exec and attach; forwarding.py; usage.py
"""

from vknode.providers.cluster.provider import ClusterProvider

__all__ = ["ClusterProvider"]
