"""The config keys that the providers with a pod network share: `process` and `slurm`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from vknode.contract.guards import Guards, words


def _as_keyword(value: object) -> str:
    return str(value).strip().lower()


class NetworkConfig(Guards):
    """This says which network pods have, and which Services they may call from their own."""

    network: Annotated[Literal["host", "pod"], BeforeValidator(_as_keyword)] = "host"
    service_namespaces: Annotated[list[str], BeforeValidator(words)] = []  # noqa: RUF012
    """A pod may also call the Services of these namespaces. `*` stands for all."""
    _pods_choose_network: ClassVar[bool] = False
    """If True, a pod may ask for another network than the config's."""

    def gives_own_network(self, manifest: Mapping[str, Any]) -> bool:
        """Say whether a pod gets a network of its own. One with `hostNetwork` never does."""
        return self.network == "pod" and not manifest["spec"].get("hostNetwork")
