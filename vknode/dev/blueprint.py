"""Checking the settings of a local cluster, and fetching and reading what they name.

This comes before the control plane starts, so that a mistake shows at once. It blocks.
"""

from dataclasses import dataclass
from pathlib import Path

from vknode.backend.loading import provider_spec
from vknode.contract.provider import BaseProvider
from vknode.dev.dump import LOADED_SELECTOR, of_kind, read_dump
from vknode.dev.kept_nodes import read_kept_nodes
from vknode.dev.pod_tools import fetch_missing_tools
from vknode.dev.settings import DevSettings
from vknode.errors import ConfigError
from vknode.kube.objects import Object
from vknode.providers.mock import MockProvider


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """This is all that a session needs, besides a control plane."""

    provider: type[BaseProvider] | None
    settings: DevSettings
    is_mock: bool
    tools: tuple[Path, ...] | None
    """If a rule has `run`, these directories hold the programs that were fetched for real pods."""
    dump: list[Object]
    has_loaded_nodes: bool

    @property
    def passes_over(self) -> bool:
        """Say whether the webhooks and APIServices of simulated pods are passed over."""
        return self.is_mock and "passing-over" not in self.settings.disable


def make_blueprint(provider: type[BaseProvider] | None, settings: DevSettings) -> Blueprint:
    """Return the blueprint for these settings. Raises ConfigError or FatalError."""
    dump = read_dump(settings.load) if settings.load else []
    was_loaded = bool(settings.cluster_dir and read_kept_nodes(settings.cluster_dir).loaded)
    if (dump or was_loaded) and not provider_spec(provider, settings).cls.simulates:
        cause = "--load" if dump else "--cluster-dir, which an earlier --load has filled"
        raise ConfigError(f"{cause}: this provider would run another cluster's pods for real")
    has_loaded_nodes = bool(of_kind(dump, "Node")) or (was_loaded and not settings._own_node_flags)
    if has_loaded_nodes:
        settings = _serving_loaded_nodes(settings)

    spec = provider_spec(provider, settings)
    is_mock = issubclass(spec.cls, MockProvider)
    tools = None
    if is_mock and any(rule.run for rule in getattr(spec.config, "rules", ())):
        if spec.cls is not MockProvider:
            raise ConfigError("--provider-config rules: `run` works with no subclass of the mock")
        tools = fetch_missing_tools()
    return Blueprint(
        provider=provider,
        settings=settings,
        is_mock=is_mock,
        tools=tools,
        dump=dump,
        has_loaded_nodes=has_loaded_nodes,
    )


def _serving_loaded_nodes(settings: DevSettings) -> DevSettings:
    """Have the agent manage the loaded Nodes, unless the user has said which to manage."""
    if settings.manage_nodes or settings.manage_nodes_annotation:
        return settings
    if settings._own_node_flags:
        flags = ", ".join(settings._own_node_flags)
        raise ConfigError(f"{flags}: cannot go with a --load that has Nodes of its own")
    return settings.model_copy(update={"manage_nodes": LOADED_SELECTOR})
