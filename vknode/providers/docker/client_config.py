"""What the `docker` command has stored for this user: its contexts and its logins.

`config.py` takes its default engine from here, and `pulls.py` the logins of the host.
"""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from vknode.podspec.images import image_repository, matches

Login = dict[str, str]
"""A login is the credentials for a registry, with the field names of the Engine API."""

_DEFAULT_HOST = "unix:///var/run/docker.sock"
_HUB_SERVER = "https://index.docker.io/v1/"
_TOKEN_USER = "<token>"
"""A credential helper gives this user name if its secret is an identity token."""
_HELPER_DEADLINE = 30


def default_host() -> str:
    """Return the address of the engine that the `docker` command would use. This blocks."""
    host = os.environ.get("DOCKER_HOST")
    if host:
        return host
    context = os.environ.get("DOCKER_CONTEXT") or _settings().get("currentContext")
    if not context or context == "default":
        return _DEFAULT_HOST
    digest = hashlib.sha256(context.encode()).hexdigest()
    path = _directory() / "contexts" / "meta" / digest / "meta.json"
    try:
        endpoints = json.loads(path.read_bytes())["Endpoints"]
        return str(endpoints["docker"]["Host"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"cannot read the Docker context {context!r} ({error}):"
            " set `host`, or choose another with `docker context use`"
        ) from error


def server_of(image: str) -> str:
    """Return the name under which Docker keeps a login for the image's registry."""
    registry = image_repository(image).partition("/")[0]
    return _HUB_SERVER if registry == "docker.io" else registry


async def host_logins(image: str) -> list[Login]:
    """Return what `docker login` has stored for the image's registry.

    Raises OSError or ValueError if that cannot be read.
    """
    settings = await run_sync(_settings)
    server = server_of(image)
    default_helper = settings.get("credsStore")
    helper = settings.get("credHelpers", {}).get(server, default_helper)
    if helper:
        return await _ask_helper(helper, server)
    entries = settings.get("auths", {}).items()
    return [_stored_login(entry) for name, entry in entries if entry and matches(name, image)]


def _stored_login(entry: dict[str, str]) -> Login:
    """Read an entry of `auths`, whose `auth` is `USER:PASSWORD` in base64."""
    fields = ("username", "password", "identitytoken")
    login: Login = {key: entry[key] for key in fields if key in entry}
    if entry.get("auth"):
        decoded = base64.b64decode(entry["auth"]).decode()
        username, _, password = decoded.partition(":")
        login |= {"username": username, "password": password}
    return login


async def _ask_helper(helper: str, server: str) -> list[Login]:
    """Return the login that a credential helper has for a server, if it has one."""
    program = f"docker-credential-{helper}"
    with anyio.move_on_after(_HELPER_DEADLINE) as waiting:
        done = await anyio.run_process([program, "get"], input=server.encode(), check=False)
    if waiting.cancelled_caught:
        raise TimeoutError(f"{program} gave no answer within {_HELPER_DEADLINE}s")
    if done.returncode and b"credentials not found" in done.stdout:
        return []
    if done.returncode:
        raise OSError(f"{program} exited with {done.returncode}")
    answer = json.loads(done.stdout)
    if answer.get("Username") == _TOKEN_USER:
        return [{"identitytoken": answer.get("Secret", "")}]
    return [{"username": answer.get("Username", ""), "password": answer.get("Secret", "")}]


def _directory() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _settings() -> dict[str, Any]:
    """Return the content of `config.json`, which is empty for a user who has none to read."""
    path = _directory() / "config.json"
    try:
        content = path.read_bytes().strip()
        return dict(json.loads(content)) if content else {}
    except (FileNotFoundError, PermissionError):
        return {}
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read {path} ({error}): mend or remove it") from error
