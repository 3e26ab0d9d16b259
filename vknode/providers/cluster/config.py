"""The cluster provider's `--provider-config`."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, model_validator
from pydantic.alias_generators import to_camel

from vknode import ConfigError
from vknode.kube.kubeconfig import Target, find_target


class ClusterConfig(BaseModel):
    model_config = ConfigDict(
        extra="forbid", alias_generator=to_camel, validate_by_name=True, str_strip_whitespace=True
    )

    kubeconfig: Path
    context: str | None = None
    namespace_prefix: str | None = Field(default=None, pattern=r"^([a-z0-9][-a-z0-9]{0,39})?$")
    api_server: HttpUrl | None = None
    report_pod_ips: bool = Field(default=False, alias="reportPodIPs")

    @model_validator(mode="after")
    def _names_a_cluster(self) -> Self:
        try:
            self.context = self.target().context  # pinned, in case current-context changes
        except ConfigError as error:
            raise ValueError(str(error).removeprefix("--")) from None
        return self

    def target(self) -> Target:
        return find_target(self.kubeconfig.expanduser(), self.context)
