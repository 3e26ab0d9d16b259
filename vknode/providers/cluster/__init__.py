"""A back end that shows another Kubernetes cluster as one node."""

from vknode.providers.cluster.provider import ClusterProvider

__all__ = ["ClusterProvider"]
