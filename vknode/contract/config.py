"""The `Config` of a provider that declares none."""

from pydantic import BaseModel, ConfigDict


class NoConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")
