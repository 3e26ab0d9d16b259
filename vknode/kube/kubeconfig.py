"""Choosing the cluster and the user, by kubectl's rules.

The result is a `Target`, which still only names its token files, certificates and plugins.
`credentials.py` reads and runs those. A kubeconfig holds secrets, so no error here quotes one.
"""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from vknode.errors import ConfigError
from vknode.kube.objects import Object
from vknode.system.addresses import is_loopback
from vknode.system.yaml_loader import BoundedLoader

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_IN_CLUSTER = "in-cluster"
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TLS_KEYS = ("certificate-authority", "insecure-skip-tls-verify", "client-certificate")
_SIZE_LIMIT = 64 * 1024 * 1024
_MALFORMED = (yaml.YAMLError, AttributeError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class Target:
    """A target is one context's `cluster` and `user` entries, with their paths made absolute."""

    context: str
    cluster: Object
    user: Object = field(repr=False)
    namespace: str = "default"

    @property
    def server(self) -> str:
        return str(self.cluster["server"]).rstrip("/")

    @property
    def host(self) -> str:
        return urlsplit(self.server).hostname or ""

    @property
    def port(self) -> int:
        parts = urlsplit(self.server)
        return parts.port or (443 if parts.scheme == "https" else 80)

    @property
    def is_in_cluster(self) -> bool:
        """Say whether this is the cluster of the pod that the agent runs in."""
        return self.context == _IN_CLUSTER

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)


def find_target(kubeconfig: Path | None, context: str | None) -> Target:
    """Return the target of a context, or of the current one. A bad kubeconfig raises ConfigError.

    The source is `kubeconfig`, else $KUBECONFIG, else ~/.kube/config, else the service account of
    the pod that the agent runs in.
    """
    if kubeconfig:
        return _from_files([kubeconfig], context)
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [Path(part).expanduser() for part in listed.split(os.pathsep) if part]
    existing = [path for path in paths if path.exists()]
    if existing:
        return _from_files(existing, context)
    if "KUBERNETES_SERVICE_HOST" in os.environ and context in (None, _IN_CLUSTER):
        return _in_cluster()
    raise ConfigError(
        f"--kubeconfig: there is no {listed}, and this is not a pod."
        " Name a kubeconfig, or try `vknode dev` for a throwaway cluster"
    )


def _in_cluster() -> Target:
    """Return the target that Kubernetes gives each pod, through variables and mounted files."""
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    if ":" in host:  # an IPv6 address
        host = f"[{host}]"
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    cluster = {
        "server": f"https://{host}:{port}",
        "certificate-authority": str(_SERVICE_ACCOUNT / "ca.crt"),
    }
    user = {"tokenFile": str(_SERVICE_ACCOUNT / "token")}
    namespace_file = _SERVICE_ACCOUNT / "namespace"
    namespace = "default"
    if namespace_file.exists():
        namespace = namespace_file.read_text().strip()
    return Target(_IN_CLUSTER, cluster, user, namespace)


def _from_files(paths: list[Path], context: str | None) -> Target:
    """Return the target of a context in these kubeconfig files, or of their current context."""
    merged = _MergedKubeconfig(paths)
    context = context or merged.current_context
    chosen = merged.required("context", context)
    cluster = merged.required("cluster", chosen.get("cluster"))
    user = merged.user(chosen.get("user", ""))

    server = cluster.get("server")
    if not isinstance(server, str):
        raise ConfigError(f"--context {context!r}: its cluster has no server")
    if _impersonates(user):
        raise ConfigError(
            f"--context {context!r}: impersonation (`as`) is not supported;"
            " use that identity's own credentials"
        )
    if "://" not in server:
        cluster["server"] = f"{_default_scheme(cluster, user)}://{server}"
    if cluster["server"].lower().startswith("http://"):
        user = {}  # as in kubectl, credentials are never sent without TLS
    return Target(str(context or ""), cluster, user, chosen.get("namespace", "default"))


def _impersonates(user: Object) -> bool:
    """Say whether a user entry has `as`, or a key such as `as-groups` that goes with it."""
    return any(key == "as" or key.startswith("as-") for key in map(str, user))


def _default_scheme(cluster: Object, user: Object) -> str:
    """Return the scheme for a server that is given without one: HTTPS if TLS is set up at all."""
    has_tls_settings = any(str(key).startswith(_TLS_KEYS) for key in cluster | user)
    return "https" if has_tls_settings else "http"


class _MergedKubeconfig:
    """This holds the contexts, clusters and users of several files.

    The first file to define a name, or the current context, wins.
    """

    def __init__(self, paths: list[Path]) -> None:
        """Read the files, or raise ConfigError."""
        self._paths = paths
        self._entries: dict[str, dict[str, Object]] = {"context": {}, "cluster": {}, "user": {}}
        self.current_context: str | None = None
        for path in paths:
            try:
                self._add_file(path)
            except OSError as error:
                raise ConfigError(f"--kubeconfig {path}: {error.strerror}") from error
            except _MALFORMED as error:
                # The parser's own message would quote the line, which may hold a credential.
                mark = getattr(error, "problem_mark", None)
                where = f" (line {mark.line + 1})" if mark else ""
                raise ConfigError(f"--kubeconfig {path}: not a valid kubeconfig{where}") from None

    def required(self, kind: str, name: object) -> Object:
        """Return the context or the cluster that has this name, or raise ConfigError."""
        by_name = self._entries[kind]
        key = str(name or "")
        if key in by_name:
            return by_name[key]
        files = os.pathsep.join(map(str, self._paths))
        problem = f"has no {kind} {name!r}" if name else f"selects no {kind}"
        known = ", ".join(by_name) or "none"
        raise ConfigError(f"--context: {files} {problem}; its {kind}s are: {known}")

    def user(self, name: object) -> Object:
        """Return the user that has this name. One that is not defined has no credentials."""
        return self._entries["user"].get(str(name), {})

    def _add_file(self, path: Path) -> None:
        data = _read(path) if path.is_file() else _read_once(path)
        documents = yaml.load_all(data, BoundedLoader)
        content = next(documents, None) or {}
        if not self.current_context:
            self.current_context = content.get("current-context")
        for kind, by_name in self._entries.items():
            for item in content.get(f"{kind}s") or ():
                if item:
                    entry = _with_absolute_paths(item.get(kind) or {}, path)
                    name = str(item.get("name") or "")
                    by_name.setdefault(name, entry)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(_SIZE_LIMIT + 1)
    if len(data) > _SIZE_LIMIT:
        raise OSError(0, "larger than 64 MiB")  # the caller reports `strerror`, the second argument
    return data


@cache
def _read_once(path: Path) -> bytes:
    """Read a pipe, such as `<(command)`, and keep its content: a second read would be empty."""
    return _read(path)


def _with_absolute_paths(entry: Object, kubeconfig: Path) -> Object:
    """Return an entry without its empty values, and with paths taken from its file's directory."""
    directory = kubeconfig.absolute().parent
    resolved = {key: value for key, value in entry.items() if value}
    for key in _PATH_KEYS:
        if key in resolved:
            resolved[key] = str(directory / resolved[key])
    plugin = resolved.get("exec", {})
    if os.sep in plugin.get("command", ""):  # a bare name is looked up in $PATH
        plugin["command"] = str(directory / plugin["command"])
    return resolved
