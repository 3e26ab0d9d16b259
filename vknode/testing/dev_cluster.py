"""`vknode dev` for a `with` block.

The test stays synchronous. The control plane starts in the test's thread, and the agent and add-ons
of `dev/session.py` run on an event loop in another.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import structlog
from anyio.from_thread import start_blocking_portal

from vknode.contract.provider import BaseProvider
from vknode.dev.blueprint import make_blueprint
from vknode.dev.control_plane.plane import ControlPlane
from vknode.dev.session import session
from vknode.dev.settings import DevSettings
from vknode.errors import ConfigError
from vknode.telemetry.logs import configure_logs


class DevCluster:
    """This is a cluster with Ready nodes, as `vknode dev` gives. The agent runs in a thread.

    `provider` is a class or a name, and `settings` are the flags of `vknode dev` as keywords.
    Raises ConfigError or FatalError. If a component dies, that is raised at the end of the block.
    """

    control_plane: ControlPlane
    """This is the cluster's control plane, through which a test gets other identities."""

    def __init__(self, provider: type[BaseProvider] | str | None = None, **settings: Any) -> None:
        if isinstance(provider, str):
            settings["provider"] = provider
            provider = None
        self._settings = DevSettings(**settings).with_defaults(quiet=True)
        if self._settings.detach or self._settings.stop:
            raise ConfigError("--detach and --stop: a DevCluster lasts for its `with` block")
        self._blueprint = make_blueprint(provider, self._settings)
        self.control_plane = ControlPlane._for_session(self._blueprint)

    def __enter__(self) -> Self:
        if not structlog.is_configured():  # the test's own choice stays
            configure_logs(self._settings.log_level, self._settings.log_format)
        with ExitStack() as stack:
            stack.enter_context(self.control_plane)
            portal = stack.enter_context(start_blocking_portal())
            running = session(self._blueprint, self.control_plane)
            stack.enter_context(portal.wrap_async_context_manager(running))
            self._stack = stack.pop_all()  # all has started, so it is for `__exit__` to stop
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def kubeconfig(self) -> Path:
        """Return the path of an administrator's kubeconfig."""
        return self.control_plane.kubeconfig

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        """Run kubectl as the administrator and return its output. Raises RuntimeError."""
        return self.control_plane.kubectl(*arguments, stdin=stdin)
