"""The settings of the `process` provider, which come from `--provider-config`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field, field_validator

from vknode.contract.config import Size
from vknode.contract.guards import HostPaths
from vknode.contract.network import NetworkConfig

# These would bring back the host's processes, or replace what a sandbox makes for itself.
_NEVER_VISIBLE = (Path("/"), Path("/dev"), Path("/proc"))


def _normalised_word(value: object) -> object:
    if isinstance(value, str):
        return value.strip().lower()
    return value


class ProcessConfig(NetworkConfig):
    """These are the provider's own settings, beside the guards that limit what pods may ask for."""

    isolation: Annotated[Literal["sandbox", "none"], BeforeValidator(_normalised_word)] = "sandbox"
    """This says whether containers get a sandbox. Under `vknode dev`, the default is `none`."""
    visible_paths: HostPaths = Field(default_factory=list)
    """Sandboxed pods see these paths of the host too, read-only."""
    bubblewrap: str = "bwrap"
    """This is the name or the path of the bubblewrap program."""
    log_size: Size = ByteSize(10 * 2**20)
    """A container's log goes on in a new file once the current one has this size."""
    log_files: int = Field(default=5, ge=2)
    """A container keeps this many files of its log."""

    @field_validator("visible_paths")
    @classmethod
    def _can_be_shown(cls, paths: list[Path]) -> list[Path]:
        for path in paths:
            if path.resolve() in _NEVER_VISIBLE:
                raise ValueError(f"{path} cannot be shown as a whole: name what is needed in it")
            if not path.exists():
                raise ValueError(f"{path} does not exist")
        return paths
