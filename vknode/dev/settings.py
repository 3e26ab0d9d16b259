"""The settings of `vknode dev`: those of `vknode run`, and a few more for the local cluster.

`control_plane/plane.py` reads those about the components, and `session.py` those about the add-ons.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator

from vknode.dev.control_plane.ports import LOOPBACK
from vknode.settings.model import Settings, setting
from vknode.settings.types import Items, UserPath, Word

CLEAR_DEADLINE = 15
"""The workloads get this many seconds to end, when the cluster does."""

_STARTUP_TIMEOUT = 120
_COMPONENTS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
_Part = Literal[
    "kube-scheduler", "load-balancers", "metrics-api", "passing-over", "pod-api-server", "storage"
]


def _component_flags(value: object) -> list[tuple[str, str]]:
    """Return a component and its flag for each `NAME=FLAG`, where FLAG may lack its dashes.

    Commas separate nothing here, since flags such as `--feature-gates` have them.
    """
    items = value if isinstance(value, list | tuple) else [value]
    flags = []
    for item in items:
        name, _, flag = map(str.strip, str(item).partition("="))
        component = name.lower()
        if component not in _COMPONENTS or not flag.strip("-"):
            raise ValueError(f"must be NAME=FLAG, where NAME is one of {', '.join(_COMPONENTS)}")
        if not flag.startswith("-"):
            flag = f"--{flag}"
        flags.append((component, flag))
    return flags


class DevSettings(Settings):
    """This is the configuration of a local cluster, and of the agent in it."""

    _under_dev: ClassVar[bool] = True

    kubernetes_version: str | None = setting(
        None, "The Kubernetes version to download. Unset: the newest there was at the first run."
    )
    bin_dir: UserPath | None = setting(
        None, "A directory with etcd and the Kubernetes programs, to use instead of a download."
    )
    cluster_dir: UserPath | None = setting(
        None, "A directory that keeps the cluster, its kubeconfig and its logs across runs."
    )
    detach: bool = setting(
        False, "With --cluster-dir: run in the background, and return once the nodes are Ready."
    )
    stop: bool = setting(False, "With --cluster-dir: stop the cluster that runs there.")
    load: UserPath | None = setting(
        None, "A YAML dump of a cluster, whose objects are created with their owners linked again."
    )
    component_arg: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_component_flags)] = (
        setting((), "A flag for a component, as kube-scheduler=--config=my.yaml. Repeatable.")
    )
    disable: Annotated[tuple[Annotated[_Part, Word], ...], Items] = setting(
        (),
        "Leave out any of kube-scheduler, load-balancers, metrics-api, passing-over,"
        " pod-api-server, storage.",
    )

    def _conflicts(self) -> Iterator[str]:
        yield from super()._conflicts()
        if self.detach and self.stop:
            yield "--detach: cannot go with --stop"
        elif (self.detach or self.stop) and not self.cluster_dir:
            given = "--detach" if self.detach else "--stop"
            yield f"{given}: needs --cluster-dir, which says which cluster is meant"

    def with_defaults(self, *, quiet: bool) -> Self:
        """Return a copy with the defaults that differ from those of `vknode run`.

        They are no taint and free ports. `quiet` is for a cluster that serves a command or a test,
        which wants few logs and must not wait for ever.
        """
        given = self.model_fields_set
        defaults: dict[str, Any] = {
            "disable_taint": "register_with_taints" not in given,
            "metrics_addr": (LOOPBACK, 0),
            "kubelet_port": 0,
        }
        if quiet:
            defaults["log_level"] = "warning"
            defaults["startup_timeout"] = _STARTUP_TIMEOUT
        applicable = {name: value for name, value in defaults.items() if name not in given}
        return self.model_copy(update=applicable)
