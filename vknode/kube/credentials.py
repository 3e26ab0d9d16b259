"""Turning a kubeconfig entry into what a request needs: a header and TLS settings."""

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
_CLUSTER_INFO = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "proxy-url",
    "disable-compression",
)


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(repr=False)
    tls: TlsConfig
    """When this changes, existing connections must be replaced."""
    proxy: str | None = field(repr=False)
    fresh_for: float = field(compare=False)


async def load_credentials(target: Target) -> Credentials:
    user, fresh_for = await _current_user(target)
    tls = TlsConfig(
        ca=_pem(target.cluster, "certificate-authority"),
        certificate=_pem(user, "client-certificate"),
        key=_pem(user, "client-key"),
        server_name=target.cluster.get("tls-server-name"),
        insecure=target.cluster.get("insecure-skip-tls-verify") is True,
    )
    tls.context()  # so that a half-written certificate never replaces a good one
    return Credentials(_headers(user), tls, proxy_for(target), fresh_for)


def _headers(user: Object) -> dict[str, str]:
    if token := user.get("token"):
        return {"Authorization": f"Bearer {token}"}
    if name := user.get("username"):
        login = base64.b64encode(f"{name}:{user.get('password', '')}".encode())
        return {"Authorization": f"Basic {login.decode()}"}
    return {}


def _pem(entry: Object, key: str) -> bytes:
    """The value of `KEY-data`, else the content of the file `KEY`."""
    if inline := entry.get(f"{key}-data"):
        return base64.b64decode(inline)
    return Path(entry[key]).read_bytes() if key in entry else b""


async def _current_user(target: Target) -> tuple[Object, float]:
    """The user entry with everything that can expire replaced by its present value."""
    user = dict(target.user)
    if "tokenFile" in user:
        user["token"] = _token_from_file(user)
    # Refreshing an OIDC token would use up the refresh token that kubectl has stored.
    if provider := user.pop("auth-provider", None):
        user["token"] = (provider.get("config") or {}).get("id-token") or ""
    if "token" in user:
        user["token"] = str(user["token"]).strip()
    plugin = user.pop("exec", None)
    if not plugin or user.keys() & {"token", "client-certificate", "client-certificate-data"}:
        return user, _REREAD_FILES

    status = await _run_plugin(plugin, target.cluster)
    user["token"] = status.get("token")
    for key, given in ("certificate", "clientCertificateData"), ("key", "clientKeyData"):
        user[f"client-{key}-data"] = base64.b64encode((status.get(given) or "").encode())
    if not (expiry := status.get("expirationTimestamp")):
        return user, math.inf
    return user, 0.8 * (datetime.fromisoformat(expiry) - datetime.now(UTC)).total_seconds()


def _token_from_file(user: Object) -> str:
    """As in kubectl, `token` is used while the file is missing or empty."""
    try:
        if token := Path(user["tokenFile"]).read_text("utf-8-sig").strip():
            return token
        raise OSError(f"the tokenFile {user['tokenFile']} is empty")
    except OSError:
        if "token" not in user:
            raise
        return str(user["token"])


def _cluster_info(cluster: Object) -> Object:
    """What a plugin with `provideClusterInfo` is told."""
    info = {key: value for key, value in cluster.items() if key in _CLUSTER_INFO}
    if ca := _pem(cluster, "certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode(ca).decode()
    for extension in cluster.get("extensions", ()):
        if extension.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = extension.get("extension")
    return info


async def _run_plugin(plugin: Object, cluster: Object) -> Object:
    """Run a credential plugin. The library's own runner would leave one that hangs alive."""
    spec: Object = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    variables = {entry["name"]: str(entry.get("value") or "") for entry in plugin.get("env") or ()}
    try:
        with anyio.fail_after(_PLUGIN_TIMEOUT):
            done = await anyio.run_process(
                [plugin["command"], *map(str, plugin.get("args") or ())],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            )
        return dict(json.loads(done.stdout)["status"])
    except TimeoutError:
        problem = f"gave no answer within {_PLUGIN_TIMEOUT}s"
    except OSError as error:
        problem = f"cannot be run: {error.strerror}. {plugin.get('installHint', '')}"
    except subprocess.CalledProcessError as error:
        problem = f"exited {error.returncode}: {error.stderr.decode(errors='replace')}"
    except (ValueError, LookupError, TypeError):
        problem = "did not print an ExecCredential"
    raise RuntimeError(f"the credential plugin {plugin['command']} {problem}".strip())
