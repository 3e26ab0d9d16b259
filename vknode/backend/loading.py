"""Finding a provider's class, its name and its configuration. `hosted.py` then creates it."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vknode.contract.context import Context
from vknode.contract.provider import BaseProvider
from vknode.errors import ConfigError, explain
from vknode.kube.kubeconfig import find_target
from vknode.settings.files import config_error, read_mapping
from vknode.settings.model import Settings
from vknode.system.state_directory import StateDirectory

_ENTRY_POINT_GROUP = "vknode.providers"


@dataclass(frozen=True, kw_only=True)
class ProviderSpec:
    """This is all that is needed to create a provider, except the cluster."""

    cls: type[BaseProvider]
    name: str
    config: BaseModel
    node_names: tuple[str, ...]
    """These are the nodes that the agent creates. There are none if it manages others' Nodes."""
    first_node: str
    """This stands for the agent where one name is needed. With no node, it is `--node-name`."""
    state_dir: Path
    cluster_domain: str = "cluster.local"
    credentials: Callable[[], Sequence[Path]] = tuple
    """This lists the files that no pod may read. It blocks."""
    create: Callable[[Context], BaseProvider] | None = None
    """`vknode dev` may have this make its own variant of the provider, in place of `cls`."""

    def state_directory(self, owner: str) -> StateDirectory:
        """Return the state directory for the cluster that `owner` identifies, not yet claimed."""
        node = self.first_node
        return StateDirectory(self.state_dir, cluster=owner, node=node, provider=self.name)


def provider_spec(provider: type[BaseProvider] | None, settings: Settings) -> ProviderSpec:
    """Describe the given provider, or else the one that the settings name. Raises ConfigError."""
    cls = check_provider(provider) if provider else find_provider(settings.provider or "mock")
    name = provider_name(cls)
    node_names = _node_names(settings)
    if cls.single_node and len(node_names) != 1:
        flag = _flag_for_many_nodes(settings, node_names)
        raise ConfigError(f"{flag}: provider {name} is a single node; leave it out")
    if not cls.simulates and any(group.devices for group in settings.node_groups):
        raise ConfigError(f"node-groups: provider {name} can give its pods no `devices`")
    return ProviderSpec(
        cls=cls,
        name=name,
        config=provider_config(cls, settings.provider_config, under_dev=settings._under_dev),
        node_names=node_names,
        first_node=node_names[0] if node_names else settings.node_name,
        state_dir=settings.state_dir or _usual_state_dir(settings.node_name),
        cluster_domain=settings.cluster_domain,
        credentials=partial(_credentials_of, settings),
    )


def find_provider(spelling: str) -> type[BaseProvider]:
    """Return the class that an entry point's name, or `module:Class`, stands for."""
    points = entry_points(group=_ENTRY_POINT_GROUP)
    installed = {point.name.lower(): point.value for point in points}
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
    """Return `found` if it is the class of a complete provider, or raise ConfigError."""
    if not (isinstance(found, type) and issubclass(found, BaseProvider)):
        raise ConfigError(
            f"--provider: {found!r} is not a subclass of vknode.Provider or vknode.ContainerRuntime"
        )
    missing = sorted(found.__abstractmethods__)
    if missing:
        raise ConfigError(f"--provider: {found.__name__} must implement {', '.join(missing)}")
    return found


def provider_name(provider: type[BaseProvider]) -> str:
    """Return the name of the class's entry point, or else its own name in lower case."""
    for point in entry_points(group=_ENTRY_POINT_GROUP):
        # An entry point may name a package that only re-exports the class.
        module = sys.modules.get(point.module)
        if getattr(module, point.attr or "", None) is provider:
            return point.name
    return provider.__name__.lower().strip("_")


def provider_config(
    provider: type[BaseProvider], given: Path | dict[str, Any] | None, *, under_dev: bool = False
) -> BaseModel:
    """Validate `--provider-config`, which is a file or its contents. Raises ConfigError."""

    def name_of(location: Sequence[object]) -> str:
        key = ".".join(map(str, location))
        return f"--provider-config {key}".strip()

    if isinstance(given, Path):
        given = read_mapping(given, "--provider-config")
    try:
        return provider.Config.model_validate(given or {}, context={"under_dev": under_dev})
    except ValidationError as error:
        raise config_error(error, provider.Config, name_of) from None


def _node_names(settings: Settings) -> tuple[str, ...]:
    if settings.manage_nodes or settings.manage_nodes_annotation:
        return ()
    if settings.node_groups:
        return tuple(settings.groups_by_node)
    if settings.nodes:
        return tuple(f"{settings.node_name}-{number}" for number in range(settings.nodes))
    return (settings.node_name,)


def _flag_for_many_nodes(settings: Settings, node_names: Sequence[str]) -> str:
    if settings.nodes:
        return "--nodes"
    return "node-groups" if node_names else "--manage-nodes"


def _usual_state_dir(node_name: str) -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(state_home, "vknode", node_name).expanduser()


def _credentials_of(settings: Settings) -> list[Path]:
    """List the agent's kubeconfigs, keys, tokens and settings, whether or not they exist."""
    user = find_target(settings.kubeconfig, settings.context).user
    candidates = [
        settings.config,
        settings.provider_config,
        settings.tls_private_key_file,
        settings.kubeconfig,
        "~/.kube",
        *os.environ.get("KUBECONFIG", "").split(os.pathsep),
        user.get("client-key"),
        user.get("tokenFile"),
    ]
    names = [name for name in candidates if name and isinstance(name, str | Path)]
    # Unlike Path.expanduser, this leaves the name of an unknown user as it is.
    return [Path(os.path.expanduser(name)) for name in names]  # noqa: PTH111
