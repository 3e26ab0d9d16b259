"""Choosing the cluster and the user, by kubectl's rules."""

import os
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from vknode.errors import ConfigError
from vknode.kube.objects import Object

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_IN_CLUSTER = "in-cluster"
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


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
            content = yaml.safe_load(path.read_bytes()) or {}
            context = context or content.get("current-context")
            for kind, named in entries.items():
                for entry in content.get(f"{kind}s") or ():
                    named.setdefault(
                        str(entry["name"]), _with_absolute_paths(entry.get(kind) or {}, path)
                    )
        except OSError as error:
            raise ConfigError(f"--kubeconfig {path}: {error.strerror}") from error
        except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            # The parser's own message would quote the line, which may hold a credential.
            mark = getattr(error, "problem_mark", None)
            where = f" (line {mark.line + 1})" if mark else ""
            raise ConfigError(f"--kubeconfig {path}: not a valid kubeconfig{where}") from None

    def entry_of(kind: str, name: object) -> Object:
        if str(name) not in entries[kind]:
            problem = f"has no {kind} {name!r}" if name else f"selects no {kind}"
            raise ConfigError(
                f"--context: {os.pathsep.join(map(str, paths))} {problem};"
                f" its {kind}s are: {', '.join(entries[kind]) or 'none'}"
            )
        return entries[kind][str(name)]

    chosen = entry_of("context", context)
    cluster = entry_of("cluster", chosen.get("cluster"))
    user = entry_of("user", chosen["user"]) if chosen.get("user") else {}
    if not (server := cluster.get("server")):
        raise ConfigError(f"--context {context!r}: its cluster has no server")
    if any(key == "as" or key.startswith("as-") for key in user):
        raise ConfigError(
            f"--context {context!r}: impersonation (`as`) is not supported;"
            " use that identity's own credentials"
        )
    if "://" not in server:
        cluster["server"] = f"https://{server}"
    return Target(str(context), cluster, user, chosen.get("namespace", "default"))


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
