"""The settings of `vknode dev`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator

from vknode.local.binaries import DEFAULT_VERSION
from vknode.settings.model import Settings, setting
from vknode.settings.types import Items, UserPath, Word

CLEAR_DEADLINE = 15
"""How long the workloads get to end, when the cluster does."""
_COMPONENTS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
_Part = Literal["kube-scheduler", "load-balancers", "metrics-api", "pod-api-server", "storage"]


def _component_flags(value: object) -> list[tuple[str, str]]:
    """Commas stay as they are, since flags such as --feature-gates have them."""
    flags = []
    for item in value if isinstance(value, list | tuple) else [value]:
        name, _, flag = map(str.strip, str(item).partition("="))
        if name.lower() not in _COMPONENTS or not flag.strip("-"):
            raise ValueError(f"must be NAME=FLAG, where NAME is one of {', '.join(_COMPONENTS)}")
        flags.append((name.lower(), flag if flag.startswith("-") else f"--{flag}"))
    return flags


class DevSettings(Settings):
    kubernetes_version: str = setting(DEFAULT_VERSION, "The Kubernetes version to download.")
    bin_dir: UserPath | None = setting(
        None, "A directory with etcd and the Kubernetes programs, to use instead of a download."
    )
    cluster_dir: UserPath | None = setting(
        None, "A directory that keeps the cluster, its kubeconfig and its logs across runs."
    )
    component_arg: Annotated[tuple[tuple[str, str], ...], BeforeValidator(_component_flags)] = (
        setting((), "A flag for a component, as kube-scheduler=--config=my.yaml. Repeatable.")
    )
    disable: Annotated[tuple[Annotated[_Part, Word], ...], Items] = setting(
        (), "Leave out any of kube-scheduler, load-balancers, metrics-api, pod-api-server, storage."
    )

    def with_defaults(self, *, quiet: bool) -> Self:
        """Those that differ from `vknode run`. `quiet` is for a command or a test."""
        defaults: dict[str, Any] = {
            "disable_taint": "register_with_taints" not in self.model_fields_set,
            "metrics_addr": ("127.0.0.1", 0),
            "kubelet_port": 0,
        }
        if quiet:
            defaults |= {"log_level": "warning", "startup_timeout": 120}
        unset = {
            name: value for name, value in defaults.items() if name not in self.model_fields_set
        }
        return self.model_copy(update=unset)
