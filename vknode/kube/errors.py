"""How a request to the API server can fail."""

import json
import re


class ApiError(Exception):
    """A request failed. `code` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class NotFound(ApiError):
    """There is no such object, or no such namespace."""


class Conflict(ApiError):
    """The object has changed since it was read, or exists already."""


class Invalid(ApiError):
    """The server will never accept what was sent."""


class WatchBroken(ApiError):
    """The connection of an open watch was lost."""


_BEYOND_ITS_NODE = re.compile(
    r'User "system:node:.*at the cluster scope|not allowed to modify node'
)
_HINTS = {
    401: "the API server does not accept these credentials; renew them or check --context",
    403: "grant this identity that permission",
}


def error_from_response(code: int, body: bytes) -> ApiError:
    """The error for an answer, which is a Status from the server or any text from a proxy."""
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        message = f"HTTP {code}: {body[:200].decode(errors='replace').strip()}"
    if code in _HINTS and (code == 401 or " cannot " in message):
        message = f"{message}: {_HINTS[code]}"
    if code == 403 and _BEYOND_ITS_NODE.search(message):
        message += (
            " (a node's identity is for that node alone: check --node-name;"
            " --nodes needs a ServiceAccount, as does --manage-nodes)"
        )
    if code == 422 and "metadata.uid: Invalid value" in message:
        return NotFound(code, message)  # another object has taken its name
    return {404: NotFound, 409: Conflict, 422: Invalid}.get(code, ApiError)(code, message)
