"""Ways to write a kubeconfig, in four independent groups. Each entry edits a `Draft`."""

import base64
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support.relays import LOGIN, Relays


@dataclass
class Draft:
    directory: Path
    relays: Relays
    plain_port: int
    """That of `kubectl proxy`."""
    port: int
    ca: bytes
    certificate: bytes
    key: bytes
    token: str
    cluster: dict = field(default_factory=dict)
    user: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)

    def file(self, name, content):
        (self.directory / name).write_bytes(content)
        return name

    def config(self):
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "x",
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": self.cluster}],
            "users": [{"name": "u", "user": self.user}],
        }


def _data(content):
    return base64.b64encode(content).decode()


def _server(address, *, ca=None, env=None, **cluster):
    def edit(draft):
        def filled(text):
            ports = {"port": draft.port, "plain": draft.plain_port, **vars(draft.relays)}
            return text.format(**ports)

        draft.cluster["server"] = filled(address)
        draft.cluster |= {key.replace("_", "-"): filled(text) for key, text in cluster.items()}
        draft.env |= {name: filled(value) for name, value in (env or {}).items()}
        if ca:
            draft.ca = getattr(draft.relays, ca).certificate_pem

    return edit


def _behind(proxy):
    """Only a proxy can reach this name."""
    return _server("https://api.invalid:{port}", tls_server_name="127.0.0.1", proxy_url=proxy)


def _in_environment(**env):
    """0.0.0.0 leads to loopback, but is not exempt from proxies as 127.0.0.1 is."""
    return _server("https://0.0.0.0:{port}", tls_server_name="127.0.0.1", env=env)


_HTTP = "http://127.0.0.1:{http}"
ROUTES = {
    "direct": _server("https://127.0.0.1:{port}"),
    "trailing slash": _server("https://127.0.0.1:{port}/"),
    "upper-case scheme": _server("HTTPS://127.0.0.1:{port}"),
    "server name": _server("https://localhost:{port}", tls_server_name="127.0.0.1"),
    "trusts the root": _server("https://127.0.0.1:{front}", ca="root"),
    "trusts the intermediate": _server("https://127.0.0.1:{front}", ca="intermediate"),
    "trusts the server itself": _server("https://127.0.0.1:{front}", ca="leaf"),
    "kubectl proxy": _server("http://127.0.0.1:{plain}"),
    "http proxy": _behind(_HTTP),
    "http proxy with a login": _behind(f"http://{LOGIN}@127.0.0.1:{{http}}"),
    "socks proxy": _behind("socks5://127.0.0.1:{socks}"),
    "socks proxy with a login": _behind(f"socks5://{LOGIN}@127.0.0.1:{{socks}}"),
    "loopback is never proxied": _server("https://127.0.0.1:{port}", env={"HTTPS_PROXY": _HTTP}),
    "HTTPS_PROXY": _in_environment(HTTPS_PROXY=_HTTP),
    "https_proxy with no scheme": _in_environment(https_proxy="127.0.0.1:{http}"),
    "HTTP_PROXY is not for https": _in_environment(HTTP_PROXY=_HTTP),
    "upper case wins": _in_environment(
        HTTPS_PROXY="socks5h://127.0.0.1:{socks}", https_proxy=_HTTP
    ),
    **{
        f"NO_PROXY={value}": _in_environment(HTTPS_PROXY=_HTTP, NO_PROXY=value)
        for value in (
            "example.test,0.0.0.0/8",
            "example.test, 10.0.0.0/8",
            "0.0.0.0",
            "0.0.0.0:{port}",
            "0.0.0.0:1",
            "a.test,*",
        )
    },
}


def _trust(key, value):
    return lambda draft: draft.cluster.update({key: value(draft)})


TRUSTS = {
    "inline CA": _trust("certificate-authority-data", lambda draft: _data(draft.ca)),
    "inline CA on several lines": _trust(
        "certificate-authority-data", lambda draft: base64.encodebytes(draft.ca).decode()
    ),
    "CA file": _trust("certificate-authority", lambda draft: draft.file("ca", draft.ca)),
    "CA file with comments and CRLF": _trust(
        "certificate-authority",
        lambda draft: draft.file("ca", "# Zürich\n".encode() + draft.ca.replace(b"\n", b"\r\n")),
    ),
    "insecure": _trust("insecure-skip-tls-verify", lambda _: True),
}


def _plugin(status, *, version="v1", **options):
    def plugin(draft):
        group = f"client.authentication.k8s.io/{version}"
        answer = {"apiVersion": group, "kind": "ExecCredential", "status": status(draft)}
        keep = 'printf %s "$KUBERNETES_EXEC_INFO" > "${0%/*}/told"'
        script = f"#!/bin/sh\n{keep}\ncat <<'END'\n{json.dumps(answer)}\nEND\n"
        (draft.directory / draft.file("plugin", script.encode())).chmod(0o755)
        fixed = {"apiVersion": group, "command": "./plugin", "interactiveMode": "Never"}
        return {"exec": fixed | options}

    return plugin


def _with_cluster_info(draft):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}
    draft.cluster["extensions"] = [{"name": "other", "extension": {"a": 1}}, extension]
    return _plugin(lambda draft: {"token": draft.token}, provideClusterInfo=True)(draft)


_NULLS = dict.fromkeys(["clientCertificateData", "clientKeyData", "expirationTimestamp"])
USERS = {
    "token": lambda draft: {"token": draft.token},
    "token file": lambda draft: {"tokenFile": draft.file("token", f"{draft.token}\n".encode())},
    "token and a missing file": lambda draft: {"token": draft.token, "tokenFile": "absent"},
    "old token and a good file": lambda draft: {
        "token": "old",
        "tokenFile": draft.file("token", draft.token.encode()),
    },
    "token and empty fields": lambda draft: {"token": draft.token, "as": "", "exec": None},
    "inline certificate": lambda draft: {
        "client-certificate-data": _data(draft.certificate),
        "client-key-data": _data(draft.key),
    },
    "certificate and key in one file": lambda draft: dict.fromkeys(
        ["client-certificate", "client-key"], draft.file("pair", draft.key + draft.certificate)
    ),
    "plugin with nulls": _plugin(lambda draft: {"token": draft.token} | _NULLS, env=None),
    "beta plugin with nanoseconds": _plugin(
        lambda draft: {
            "token": draft.token,
            "expirationTimestamp": "2099-01-01T00:00:00.123456789+01:00",
        },
        version="v1beta1",
        env=[{"name": "EMPTY"}],
    ),
    "plugin with a certificate": _plugin(
        lambda draft: {
            "clientCertificateData": draft.certificate.decode(),
            "clientKeyData": draft.key.decode(),
        }
    ),
    "plugin with cluster info": _with_cluster_info,
    "token beside a plugin that fails": lambda draft: (
        _plugin(lambda _: {}, command=sys.executable, args=["-c", "1/0"])(draft)
        | {"token": draft.token}
    ),
}


def _yaml(config):
    return yaml.safe_dump(config, width=10_000)


def _appended(kind, entry):
    return lambda config: _yaml(config | {kind: [*config[kind], entry]})


FORMATS = {
    "yaml": _yaml,
    "json with tabs": lambda config: json.dumps(config, indent="\t"),
    "tab after a value": lambda config: _yaml(config).replace("Config\n", "Config\t\n"),
    "tab after a colon": lambda config: _yaml(config).replace("kind: ", "kind:\t"),
    "BOM and CRLF": lambda config: "\ufeff" + _yaml(config).replace("\n", "\r\n"),
    "ends in ---": lambda config: _yaml(config) + "---\n",
    "second document": lambda config: _yaml(config) + "---\ncurrent-context: other\n",
    "user with no name": _appended("users", {"user": {"token": "other"}}),
    "null entry": _appended("clusters", None),
    "bare =": lambda config: _yaml(config) + "extensions:\n- name: e\n  extension:\n    op: =\n",
    "date as a name": lambda config: _yaml(config).replace(": u\n", ": 2024-13-01\n"),
    "merge key": lambda config: _yaml(config).replace("kind: Config", "<<: {kind: Config}"),
    "no kind": lambda config: _yaml(config | {"kind": None, "apiVersion": None}),
}
