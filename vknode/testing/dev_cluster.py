"""`vknode dev` for a `with` block."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import structlog
from anyio.from_thread import start_blocking_portal

from vknode.contract.provider import BaseProvider
from vknode.dev.control_plane import DevControlPlane
from vknode.dev.session import session
from vknode.dev.settings import DevSettings
from vknode.local.control_plane import ControlPlane
from vknode.providers.loading import provider_spec
from vknode.telemetry.logs import configure_logs


class DevCluster:
    """A cluster with Ready nodes, as `vknode dev` gives. The agent runs in a thread.

    `provider` is a class or a name, and `settings` are the flags of `vknode dev` as keywords.
    Raises ConfigError or FatalError. If a component dies, that is raised at the end of the block.
    """

    control_plane: ControlPlane

    def __init__(self, provider: type[BaseProvider] | str | None = None, **settings: Any) -> None:
        if isinstance(provider, str):
            provider, settings = None, settings | {"provider": provider}
        self._provider = provider
        self._settings = DevSettings(**settings).with_defaults(quiet=True)
        provider_spec(provider, self._settings)  # fails now, rather than after a start
        self.control_plane = self._plane = DevControlPlane(self._settings)

    def __enter__(self) -> Self:
        if not structlog.is_configured():
            configure_logs(self._settings.log_level, self._settings.log_format)
        with ExitStack() as stack:
            stack.enter_context(self._plane)
            portal = stack.enter_context(start_blocking_portal())
            running = session(self._provider, self._settings, self._plane)
            stack.enter_context(portal.wrap_async_context_manager(running))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def kubeconfig(self) -> Path:
        """An administrator's kubeconfig."""
        return self._plane.kubeconfig

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        """Run kubectl as the administrator and return its output. Raises RuntimeError."""
        return self._plane.kubectl(*arguments, stdin=stdin)
