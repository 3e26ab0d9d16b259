"""Finding a provider's class, its name and its configuration."""

import os
import pkgutil
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vknode.contract.provider import BaseProvider
from vknode.errors import ConfigError, explain
from vknode.provider_client import ProviderSpec
from vknode.settings.files import config_error, read_mapping
from vknode.settings.model import Settings

_GROUP = "vknode.providers"


def provider_spec(provider: type[BaseProvider] | None, settings: Settings) -> ProviderSpec:
    cls = check_provider(provider) if provider else find_provider(settings.provider or "mock")
    states = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    names = _node_names(settings)
    if cls.single_node and len(names) != 1:
        flag = "--nodes" if settings.nodes else "node-groups" if names else "--manage-nodes"
        raise ConfigError(f"{flag}: provider {provider_name(cls)} is a single node; leave it out")
    return ProviderSpec(
        cls=cls,
        name=provider_name(cls),
        config=provider_config(cls, settings.provider_config),
        node_names=names,
        first_node=names[0] if names else settings.node_name,
        state_dir=settings.state_dir or Path(states, "vknode", settings.node_name).expanduser(),
        cluster_domain=settings.cluster_domain,
    )


def find_provider(spelling: str) -> type[BaseProvider]:
    """The class that an entry point's name or `module:Class` stands for."""
    installed = {point.name.lower(): point.value for point in entry_points(group=_GROUP)}
    if ".py:" in spelling and Path(spelling.partition(":")[0]).is_file():
        raise ConfigError(
            f"--provider {spelling!r}: must name a module, without .py or a directory"
        )
    if ":" in spelling:
        sys.path.insert(0, str(Path.cwd()))
    elif spelling.lower() not in installed:
        names = ", ".join(sorted(installed))
        raise ConfigError(f"--provider {spelling!r}: must be module:Class or one of {names}")
    try:
        found = pkgutil.resolve_name(installed.get(spelling.lower(), spelling))
    except Exception as error:
        raise ConfigError(f"--provider {spelling!r}: cannot be loaded: {explain(error)}") from error
    return check_provider(found)


def check_provider(found: object) -> type[BaseProvider]:
    if not (isinstance(found, type) and issubclass(found, BaseProvider)):
        raise ConfigError(
            f"--provider: {found!r} is not a subclass of vknode.Provider or vknode.ContainerRuntime"
        )
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"--provider: {found.__name__} must implement {', '.join(missing)}")
    return found


def provider_name(provider: type[BaseProvider]) -> str:
    """The name of the class's entry point, or else its own name in lower case."""
    for point in entry_points(group=_GROUP):
        # An entry point may name a package that only re-exports the class.
        if getattr(sys.modules.get(point.module), point.attr or "", None) is provider:
            return point.name
    return provider.__name__.lower().strip("_")


def provider_config(provider: type[BaseProvider], given: Path | dict[str, Any] | None) -> BaseModel:
    data = read_mapping(given, "--provider-config") if isinstance(given, Path) else given or {}
    try:
        return provider.Config.model_validate(data)
    except ValidationError as error:
        raise config_error(
            error,
            provider.Config,
            lambda location: f"--provider-config {'.'.join(map(str, location))}".strip(),
        ) from None


def _node_names(settings: Settings) -> tuple[str, ...]:
    if settings.manage_nodes or settings.manage_nodes_annotation:
        return ()
    if settings.node_groups:
        return tuple(name for group in settings.node_groups for name in group.node_names)
    name, count = settings.node_name, settings.nodes
    return tuple(f"{name}-{number}" for number in range(count)) if count else (name,)
