"""The docker provider's `--provider-config`.

The settings that say which pods may run are those of `contract/guards.py`.
"""

from pathlib import Path

from pydantic import ByteSize, Field, field_validator

from vknode.contract.config import Size
from vknode.contract.guards import Guards
from vknode.providers.docker.client_config import default_host


class DockerConfig(Guards):
    """These settings say which engine to use, and how it is to run containers."""

    supported_features = (
        "appArmorProfile",
        "mountPropagation",
        "seLinuxOptions",
        "seccompProfile",
        "sysctls",
    )

    host: str = Field(default="", validate_default=True)
    """This is the engine's address. By default it is the one that the `docker` command uses."""
    pause_image: str = Field(default="registry.k8s.io/pause:3.10", min_length=1)
    relay_image: str = Field(default="docker.io/library/busybox:1.37", min_length=1)
    """This image has `nc`, `du` and `rm`, for what an agent that is not root cannot do itself."""
    network: str = "bridge"
    seccomp_default: bool = True
    """If True, a container that names no seccomp profile gets the engine's, and otherwise none."""
    seccomp_profile_root: Path | None = None
    use_host_credentials: bool = False
    """If True, every pod may pull with what `docker login` has stored for the agent's user."""
    log_size: Size = ByteSize(10 * 2**20)
    log_files: int = Field(default=5, ge=2)
    use_engine_log_driver: bool = False
    """If True, logs are left to the engine's default driver, with the engine's own limits."""

    @field_validator("host")
    @classmethod
    def _can_be_dialled(cls, host: str) -> str:
        host = host or default_host().strip()
        if not host.startswith(("unix://", "tcp://")):
            raise ValueError(
                f"the engine at {host} cannot be used: `host`, DOCKER_HOST or the Docker context"
                " must be unix:///PATH or tcp://HOST:PORT"
            )
        return host
