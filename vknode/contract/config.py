"""The `Config` of a provider that declares none, and a type that other configs share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field


def _with_unit(value: object) -> object:
    """Accept Kubernetes' `10Mi` for `10MiB`."""
    if isinstance(value, str) and value.strip().endswith("i"):
        return f"{value.strip()}B"
    return value


Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_with_unit)]


class NoConfig(BaseModel):
    """This is the `Config` of a provider that takes no keys."""

    model_config = ConfigDict(extra="forbid")
