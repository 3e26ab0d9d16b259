"""A back end that runs images on Docker or podman."""

from vknode.providers.docker.provider import DockerProvider

__all__ = ["DockerProvider"]
