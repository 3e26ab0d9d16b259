"""Where settings come from besides arguments: the environment, then the `--config` file."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_settings import PydanticBaseSettingsSource

from vknode.errors import ConfigError
from vknode.settings.files import read_mapping
from vknode.settings.types import DEFAULT_TAINT

PREFIX = "VKNODE_"

# What Go's virtual-kubelet calls our settings. After a dot comes a part of the default taint.
GO_SPELLINGS = {
    "--nodename": "node_name",
    "DEFAULT_NODE_NAME": "node_name",
    "VKUBELET_POD_IP": "node_ip",
    "KUBELET_PORT": "kubelet_port",
    "APISERVER_CERT_LOCATION": "tls_cert_file",
    "APISERVER_KEY_LOCATION": "tls_private_key_file",
    "APISERVER_CA_CERT_LOCATION": "client_ca_file",
    "VKUBELET_TAINT_KEY": "register_with_taints.key",
    "VKUBELET_TAINT_VALUE": "register_with_taints.value",
    "VKUBELET_TAINT_EFFECT": "register_with_taints.effect",
}

# Kubernetes gives a pod such variables for each Service whose name begins with "vknode".
_SERVICE_LINK = re.compile(r"\w+(_SERVICE_(HOST|PORT\w*)|_PORT_\d+_\w+)=.*|\w+_PORT=\w+://.*")


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _variables() -> dict[str, str]:
    """Our variables that have a value, by the name of the setting."""
    return {
        name.upper().removeprefix(PREFIX).lower(): value.strip()
        for name, value in os.environ.items()
        if name.upper().startswith(PREFIX)
        and value.strip()
        and not _SERVICE_LINK.fullmatch(f"{name}={value}")
    }


def unknown_variables(settings: Collection[str]) -> list[str]:
    return [PREFIX + name.upper() for name in _variables() if name not in settings]


class _Source(PydanticBaseSettingsSource):
    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        return self().get(field_name), field_name, False

    def unset(self, found: dict[str, Any]) -> dict[str, Any]:
        """Leave out what a stronger source has set, since maps would be merged otherwise."""
        return {name: value for name, value in found.items() if name not in self.current_state}


class Environment(_Source):
    def __call__(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for variable, target in GO_SPELLINGS.items():
            value = os.environ.get(variable, "").strip()
            if value and not _SERVICE_LINK.fullmatch(f"{variable}={value}"):
                name, _, part = target.partition(".")
                found[name] = (
                    replace(found.get(name, DEFAULT_TAINT), **{part: value}) if part else value
                )
        known = self.settings_cls.model_fields
        return self.unset(found | {k: v for k, v in _variables().items() if k in known})


class ConfigFile(_Source):
    def __call__(self) -> dict[str, Any]:
        if not (path := self.current_state.get("config")):
            return {}
        found: dict[str, Any] = {}
        for key, value in read_mapping(Path(path), "--config").items():
            name = key.strip().lower().replace("-", "_")
            if name in found:
                raise ConfigError(f"--config {path}: {key!r} is given twice")
            found[name] = value
        return self.unset(found)
