"""Turning a kubeconfig's entries into what a request needs: a header, TLS settings and a proxy.

Credentials are a snapshot. Token files change and the tokens of plugins expire, so each snapshot
says how long it is fresh, and `connection.py` loads another in time.
"""

import base64
import json
import math
import os
import subprocess
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import anyio

from vknode.kube.kubeconfig import Target
from vknode.kube.objects import Object
from vknode.kube.pool import TlsConfig
from vknode.kube.proxies import proxy_for

_REREAD_FILES = 60
_PLUGIN_TIMEOUT = 60
_RENEW_AT = 0.8  # of the time that a plugin's credentials have left
_KEYS_THAT_OVERRIDE_A_PLUGIN = frozenset({"token", "client-certificate", "client-certificate-data"})
_CLUSTER_INFO_KEYS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "proxy-url",
    "disable-compression",
)


@dataclass(frozen=True)
class Credentials:
    """This is all that a request needs to reach the API server and to be known by it."""

    headers: dict[str, str] = field(repr=False)
    tls: TlsConfig
    """When the TLS settings change, existing connections must be replaced."""
    proxy: str | None = field(repr=False)
    fresh_for: float = field(compare=False)
    """The credentials should be loaded again after this many seconds."""


async def load_credentials(target: Target) -> Credentials:
    """Read the files that a target names, and run its credential plugin if it has one."""
    user, fresh_for = await _current_user(target)
    tls = TlsConfig(
        ca=_pem(target.cluster, "certificate-authority"),
        certificate=_pem(user, "client-certificate"),
        key=_pem(user, "client-key"),
        server_name=target.cluster.get("tls-server-name"),
        insecure=target.cluster.get("insecure-skip-tls-verify") is True,
    )
    tls.context()  # this raises, so that a half-written certificate never replaces a good one
    return Credentials(_headers(user), tls, proxy_for(target), fresh_for)


def _headers(user: Object) -> dict[str, str]:
    if user.get("token"):
        return {"Authorization": f"Bearer {user['token']}"}
    if user.get("username"):
        login = f"{user['username']}:{user.get('password', '')}"
        encoded = base64.b64encode(login.encode()).decode()
        return {"Authorization": f"Basic {encoded}"}
    return {}


def _pem(entry: Object, key: str) -> bytes:
    """Return the value of `KEY-data`, else the content of the file `KEY`, else no bytes."""
    inline = entry.get(f"{key}-data")
    if inline:
        return base64.b64decode(inline)
    if key in entry:
        return Path(entry[key]).read_bytes()
    return b""


async def _current_user(target: Target) -> tuple[Object, float]:
    """Return the user entry as it stands now, and the seconds for which that is fresh.

    Whatever can expire is replaced by its present value, as a plain token or an inline certificate.
    """
    user = dict(target.user)
    if "tokenFile" in user:
        user["token"] = _token_from_file(user)
    auth_provider = user.pop("auth-provider", None)
    if auth_provider:
        # Refreshing an OIDC token would use up the refresh token that kubectl has stored.
        config = auth_provider.get("config") or {}
        user["token"] = config.get("id-token") or ""
    if "token" in user:
        user["token"] = str(user["token"]).strip()

    plugin = user.pop("exec", None)
    if not plugin or user.keys() & _KEYS_THAT_OVERRIDE_A_PLUGIN:
        return user, _REREAD_FILES
    status = await _run_plugin(plugin, target.cluster)
    user["token"] = status.get("token")
    user["client-certificate-data"] = _as_inline(status.get("clientCertificateData"))
    user["client-key-data"] = _as_inline(status.get("clientKeyData"))
    return user, _seconds_until_renewal(status.get("expirationTimestamp"))


def _token_from_file(user: Object) -> str:
    """Read a user's `tokenFile`. As in kubectl, `token` is used while it is missing or empty."""
    try:
        token = Path(user["tokenFile"]).read_text("utf-8-sig").strip()
        if not token:
            raise OSError(f"the tokenFile {user['tokenFile']} is empty")
    except OSError:
        if "token" not in user:
            raise
        return str(user["token"])
    return token


def _as_inline(pem: str | None) -> bytes:
    """Encode the PEM text from a plugin as a kubeconfig's `-data` keys have it."""
    return base64.b64encode((pem or "").encode())


def _seconds_until_renewal(expiry: str | None) -> float:
    if not expiry:
        return math.inf
    time_left = datetime.fromisoformat(expiry) - datetime.now(UTC)
    return _RENEW_AT * time_left.total_seconds()


async def _run_plugin(plugin: Object, cluster: Object) -> Object:
    """Run a credential plugin, and return the status of the ExecCredential that it prints.

    kubernetes_asyncio has a runner of its own, but that would leave a plugin that hangs alive.
    """
    request = _plugin_request(plugin, cluster)
    environment = dict(os.environ)
    for variable in plugin.get("env") or ():
        environment[variable["name"]] = str(variable.get("value") or "")
    try:
        environment["KUBERNETES_EXEC_INFO"] = json.dumps(request)
        arguments = [str(argument) for argument in plugin.get("args") or ()]
        with anyio.fail_after(_PLUGIN_TIMEOUT):
            finished = await anyio.run_process(
                [plugin["command"], *arguments], stdin=subprocess.DEVNULL, env=environment
            )
        return dict(json.loads(finished.stdout)["status"])
    except TimeoutError:
        problem = f"gave no answer within {_PLUGIN_TIMEOUT}s"
    except OSError as error:
        problem = f"cannot be run: {error.strerror}. {plugin.get('installHint', '')}"
    except subprocess.CalledProcessError as error:
        problem = f"exited {error.returncode}: {error.stderr.decode(errors='replace')}"
    except (ValueError, LookupError, TypeError):
        problem = "did not print an ExecCredential"
    raise RuntimeError(f"the credential plugin {plugin['command']} {problem}".strip())


def _plugin_request(plugin: Object, cluster: Object) -> Object:
    """Return the ExecCredential that tells a plugin what is wanted of it."""
    spec: Object = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    return {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}


def _cluster_info(cluster: Object) -> Object:
    """Return what a plugin with `provideClusterInfo` is told about the cluster."""
    info = {key: value for key, value in cluster.items() if key in _CLUSTER_INFO_KEYS}
    ca = _pem(cluster, "certificate-authority")
    if ca:
        info["certificate-authority-data"] = base64.b64encode(ca).decode()
    for extension in cluster.get("extensions", ()):
        if extension.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = extension.get("extension")
    return info
