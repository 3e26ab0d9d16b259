"""Where settings come from besides arguments: the environment, and then the `--config` file.

`Settings` asks these sources in that order, and the first that has a setting gives all of it. In
the environment, a `VKNODE_*` variable beats one that is spelled as for Go's virtual-kubelet.
The sources only find values. The types in `types.py` convert and check them.
"""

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
from vknode.settings.types import DEFAULT_TAINT, Taint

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
_TAINT_PART = "register_with_taints."

# Kubernetes gives a pod such variables for each Service. If the Service's name begins with
# "vknode", they look like settings.
_SERVICE_LINK = re.compile(r"\w+(_SERVICE_(HOST|PORT\w*)|_PORT_\d+_\w+)=.*|\w+_PORT=\w+://.*")


def flag(setting: str) -> str:
    """Return the flag of a setting, such as `--node-name` for `node_name`."""
    return "--" + setting.replace("_", "-")


class _Source(PydanticBaseSettingsSource):
    """This is a source that gives all its settings at once, when it is called."""

    def get_field_value(self, field: FieldInfo, field_name: str) -> tuple[Any, str, bool]:
        """Return one setting's value, its name, and that it is not JSON, as pydantic demands."""
        return self().get(field_name), field_name, False

    def still_unset(self, found: dict[str, Any]) -> dict[str, Any]:
        """Leave out what a stronger source has set, since maps would be merged otherwise."""
        return {name: value for name, value in found.items() if name not in self.current_state}


class Environment(_Source):
    """This source reads our own variables, and those of Go's virtual-kubelet."""

    def __call__(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for target, value in _go_variables().items():
            if target.startswith(_TAINT_PART):
                found["register_with_taints"] = go_taint(DEFAULT_TAINT)
            else:
                found[target] = value
        for name, value in _own_variables().items():
            if name in self.settings_cls.model_fields:
                found[name] = value
        return self.still_unset(found)


class ConfigFile(_Source):
    """This source reads the file that a stronger source has named as `config`."""

    def __call__(self) -> dict[str, Any]:
        path = self.current_state.get("config")
        if not path:
            return {}
        found: dict[str, Any] = {}
        for key, value in read_mapping(Path(path), "--config").items():
            name = key.strip().lower().replace("-", "_")
            if name in found:
                raise ConfigError(f"--config {path}: {key!r} is given twice")
            found[name] = value
        return self.still_unset(found)


def unknown_variables(settings: Collection[str]) -> list[str]:
    """Return the names of the `VKNODE_*` variables that stand for none of these settings."""
    return [PREFIX + name.upper() for name in _own_variables() if name not in settings]


def go_taint(base: Taint) -> Taint:
    """Return the taint `base`, with the parts replaced that `VKUBELET_TAINT_*` variables set."""
    parts = {
        target.removeprefix(_TAINT_PART): value
        for target, value in _go_variables().items()
        if target.startswith(_TAINT_PART)
    }
    return replace(base, **parts)


def _own_variables() -> dict[str, str]:
    """Return the `VKNODE_*` variables that have a value, by the name of the setting."""
    found = {}
    for variable, value in os.environ.items():
        if not variable.upper().startswith(PREFIX):
            continue
        if value.strip() and not _is_service_link(variable, value):
            name = variable.upper().removeprefix(PREFIX).lower()
            found[name] = value.strip()
    return found


def _go_variables() -> dict[str, str]:
    """Return the variables of Go's virtual-kubelet that have a value, by what they set here."""
    found = {}
    for variable, target in GO_SPELLINGS.items():
        value = os.environ.get(variable, "").strip()
        if value and not _is_service_link(variable, value):
            found[target] = value
    return found


def _is_service_link(variable: str, value: str) -> bool:
    return bool(_SERVICE_LINK.fullmatch(f"{variable}={value}"))
