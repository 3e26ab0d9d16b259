"""Choosing the cluster and the user, by kubectl's rules."""

import os
from dataclasses import dataclass, field
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from vknode.errors import ConfigError
from vknode.kube.objects import Object
from vknode.yaml_loader import Loader

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_IN_CLUSTER = "in-cluster"
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TLS_KEYS = ("certificate-authority", "insecure-skip-tls-verify", "client-certificate")
_SIZE_LIMIT = 64 * 1024 * 1024


@dataclass(frozen=True)
class Target:
    """A context's `cluster` and `user` entries, with absolute paths."""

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
    def on_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def find_target(kubeconfig: Path | None, context: str | None) -> Target:
    """Read `kubeconfig`, else $KUBECONFIG, else ~/.kube/config, else the pod's service account."""
    if kubeconfig:
        return _from_files([kubeconfig], context)
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [Path(part).expanduser() for part in listed.split(os.pathsep) if part]
    if existing := [path for path in paths if path.exists()]:
        return _from_files(existing, context)
    if "KUBERNETES_SERVICE_HOST" in os.environ and context in (None, _IN_CLUSTER):
        return _in_cluster()
    raise ConfigError(
        f"--kubeconfig: there is no {listed}, and this is not a pod."
        " Name a kubeconfig, or try `vknode dev` for a throwaway cluster"
    )


def _in_cluster() -> Target:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    host = f"[{host}]" if ":" in host else host
    cluster = {
        "server": f"https://{host}:{os.environ.get('KUBERNETES_SERVICE_PORT', 443)}",
        "certificate-authority": str(_SERVICE_ACCOUNT / "ca.crt"),
    }
    own = _SERVICE_ACCOUNT / "namespace"
    namespace = own.read_text().strip() if own.exists() else "default"
    return Target(_IN_CLUSTER, cluster, {"tokenFile": str(_SERVICE_ACCOUNT / "token")}, namespace)


def _from_files(paths: list[Path], context: str | None) -> Target:
    # The first file to define a name, or the current context, wins.
    entries: dict[str, dict[str, Object]] = {"context": {}, "cluster": {}, "user": {}}
    for path in paths:
        try:
            data = _read(path) if path.is_file() else _read_once(path)
            content = next(yaml.load_all(data, Loader), None) or {}
            context = context or content.get("current-context")
            for kind, named in entries.items():
                for entry in filter(None, content.get(f"{kind}s") or ()):
                    values = _with_absolute_paths(entry.get(kind) or {}, path)
                    named.setdefault(str(entry.get("name") or ""), values)
        except OSError as error:
            raise ConfigError(f"--kubeconfig {path}: {error.strerror}") from error
        except (yaml.YAMLError, AttributeError, RecursionError, TypeError, ValueError) as error:
            # The parser's own message would quote the line, which may hold a credential.
            mark = getattr(error, "problem_mark", None)
            where = f" (line {mark.line + 1})" if mark else ""
            raise ConfigError(f"--kubeconfig {path}: not a valid kubeconfig{where}") from None

    def entry_of(kind: str, name: object) -> Object:
        if (key := str(name or "")) not in entries[kind]:
            problem = f"has no {kind} {name!r}" if name else f"selects no {kind}"
            raise ConfigError(
                f"--context: {os.pathsep.join(map(str, paths))} {problem};"
                f" its {kind}s are: {', '.join(entries[kind]) or 'none'}"
            )
        return entries[kind][key]

    chosen = entry_of("context", context)
    cluster = entry_of("cluster", chosen.get("cluster"))
    user = entries["user"].get(str(chosen.get("user", "")), {})
    if not isinstance(server := cluster.get("server"), str):
        raise ConfigError(f"--context {context!r}: its cluster has no server")
    if any(str(key).partition("-")[0] == "as" for key in user):
        raise ConfigError(
            f"--context {context!r}: impersonation (`as`) is not supported;"
            " use that identity's own credentials"
        )
    if "://" not in server:
        secure = any(str(key).startswith(_TLS_KEYS) for key in cluster | user)
        cluster["server"] = f"{'https' if secure else 'http'}://{server}"
    if cluster["server"].lower().startswith("http://"):
        user = {}  # as in kubectl, credentials are never sent without TLS
    return Target(str(context or ""), cluster, user, chosen.get("namespace", "default"))


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(_SIZE_LIMIT + 1)) > _SIZE_LIMIT:
            raise OSError(0, "larger than 64 MiB")
    return data


_read_once = cache(_read)
"""For a pipe, such as `<(command)`, which is empty when it is read again."""


def _with_absolute_paths(entry: Object, kubeconfig: Path) -> Object:
    """The entry without empty values, and with paths resolved from the file's own directory."""
    directory = kubeconfig.absolute().parent
    entry = {
        key: str(directory / value) if key in _PATH_KEYS else value
        for key, value in entry.items()
        if value
    }
    if os.sep in entry.get("exec", {}).get("command", ""):
        entry["exec"]["command"] = str(directory / entry["exec"]["command"])
    return entry
