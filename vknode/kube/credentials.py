"""Turning a kubeconfig entry into what a request needs: a header and TLS settings."""

import base64
import json
import math
import os
import subprocess
import urllib.request
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from kubernetes_asyncio.config import load_kube_config_from_dict

from vknode import pki
from vknode.kube.kubeconfig import Target
from vknode.kube.objects import Object

_REREAD_FILES = 60
_PLUGIN_TIMEOUT = 60


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(repr=False)
    ca: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)
    configuration: Any = field(repr=False, compare=False)
    fresh_for: float = field(compare=False)

    @property
    def tls(self) -> tuple[bytes, ...]:
        """When this changes, existing connections must be replaced."""
        return self.ca, self.certificate, self.key

    def new_pool(self) -> Any:
        with pki.as_file(self.key) as path:
            self.configuration.key_file = path if self.key else None
            return RESTClientObject(self.configuration, maxsize=0)


async def load_credentials(target: Target) -> Credentials:
    user, fresh_for = await _current_user(target)
    # The library would write an inline key to a temporary file, which a crash leaves behind.
    inline = base64.b64decode(user.pop("client-key-data", ""))
    configuration = Configuration()
    await load_kube_config_from_dict(
        {
            "current-context": "",
            "contexts": [{"name": "", "context": {"cluster": "cluster", "user": "user"}}],
            "clusters": [{"name": "cluster", "cluster": target.cluster}],
            "users": [{"name": "user", "user": user}],
        },
        client_configuration=configuration,
    )
    # Left to aiohttp, the proxy is looked up in a thread for every request.
    configuration.trust_env = False
    configuration.proxy = proxy_for(target)
    # Go accepts the CAs of older clusters, which Python 3.13 would not.
    configuration.disable_strict_ssl_verification = True
    token = configuration.api_key.get("BearerToken")
    return Credentials(
        headers={"Authorization": token} if token else {},
        ca=_content(configuration.ssl_ca_cert),
        certificate=_content(configuration.cert_file),
        key=inline or _content(configuration.key_file),
        configuration=configuration,
        fresh_for=fresh_for,
    )


def proxy_for(target: Target) -> str | None:
    if proxy := target.cluster.get("proxy-url"):
        return str(proxy)
    if target.on_loopback or urllib.request.proxy_bypass(target.host):
        return None
    return urllib.request.getproxies().get(urlsplit(target.server).scheme)


def _content(path: str | None) -> bytes:
    return Path(path).read_bytes() if path else b""


async def _current_user(target: Target) -> tuple[Object, float]:
    """The user entry with everything that can expire replaced by its present value."""
    user = dict(target.user)
    if path := user.pop("tokenFile", None):
        user["token"] = _content(path).decode("utf-8-sig")
    # Refreshing an OIDC token would use up the refresh token that kubectl has stored.
    if provider := user.pop("auth-provider", None):
        user["token"] = provider.get("config", {}).get("id-token", "")
    if "token" in user:
        user["token"] = str(user["token"]).strip()
    plugin = user.pop("exec", None)
    if not plugin or user.keys() & {"token", "client-certificate", "client-certificate-data"}:
        return user, _REREAD_FILES

    status = await _run_plugin(plugin, target.cluster)
    user["token"] = status.get("token", "")
    if "clientCertificateData" in status:
        user["client-certificate-data"] = base64.b64encode(status["clientCertificateData"].encode())
        user["client-key-data"] = base64.b64encode(status["clientKeyData"].encode())
    if not (expiry := status.get("expirationTimestamp")):
        return user, math.inf
    return user, 0.8 * (datetime.fromisoformat(expiry) - datetime.now(UTC)).total_seconds()


async def _run_plugin(plugin: Object, cluster: Object) -> Object:
    """Run a credential plugin. The library's own runner would leave one that hangs alive."""
    spec: Object = {"interactive": False}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = {key: value for key, value in cluster.items() if key != "extensions"}
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    variables = {variable["name"]: variable["value"] for variable in plugin.get("env") or ()}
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
