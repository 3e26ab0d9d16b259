"""The provider's `--provider-config`."""

import os
from pathlib import Path

from pydantic import Field, field_validator

from vknode.contract.guards import Guards


class DockerConfig(Guards):
    supported_features = (
        "appArmorProfile",
        "mountPropagation",
        "seLinuxOptions",
        "seccompProfile",
        "sysctls",
    )

    host: str = Field(
        default_factory=lambda: os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock",
        validate_default=True,
    )
    pause_image: str = "registry.k8s.io/pause:3.10"
    network: str = "bridge"
    seccomp_default: bool = True
    """Whether a container that names no seccomp profile gets the engine's, or none."""
    seccomp_profile_root: Path | None = None

    @field_validator("host")
    @classmethod
    def _can_be_dialled(cls, host: str) -> str:
        if not host.startswith(("unix://", "tcp://")):
            raise ValueError("it, or DOCKER_HOST, must be unix:///PATH or tcp://HOST:PORT")
        return host
