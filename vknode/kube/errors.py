"""How a request to the API server can fail.

`client.py` raises only these errors. A subclass exists where some caller acts on the difference.
The message is written for an operator, and says the way out where one is known.
"""

import json
import re
from http import HTTPStatus

from vknode.kube.objects import Object

NO_STATUS = 0
"""This is the code of an error for which there is no HTTP status, as when no answer came."""

_QUOTED_BYTES = 200
_BEYOND_ITS_NODE = re.compile(
    r'User "system:node:.*at the cluster scope|not allowed to modify node'
)


class ApiError(Exception):
    """A request failed. Its `code` is the HTTP status, or NO_STATUS."""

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


class WatchEnded(ApiError):
    """The server ended an open watch with an ERROR event, whose object is `status`."""

    def __init__(self, status: Object) -> None:
        super().__init__(status["code"], status["message"])
        details = status.get("details") or {}
        self.retry_after: float = details.get("retryAfterSeconds", 0)


def error_from_response(code: int, body: bytes) -> ApiError:
    """Return the error for an answer, whose body is a server's Status or any text from a proxy."""
    message = _with_hints(code, _message_in(code, body))
    match code:
        case HTTPStatus.NOT_FOUND:
            return NotFound(code, message)
        case HTTPStatus.CONFLICT:
            return Conflict(code, message)
        case HTTPStatus.UNPROCESSABLE_ENTITY if "metadata.uid: Invalid value" in message:
            return NotFound(code, message)  # another object has taken its name
        case HTTPStatus.UNPROCESSABLE_ENTITY:
            return Invalid(code, message)
    return ApiError(code, message)


def _message_in(code: int, body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        beginning = body[:_QUOTED_BYTES].decode(errors="replace").strip()
        return f"HTTP {code}: {beginning}"


def _with_hints(code: int, message: str) -> str:
    """Add the way out to a message that refuses our credentials or our permissions."""
    if code == HTTPStatus.UNAUTHORIZED:
        message += (
            ": the API server does not accept these credentials; renew them or check --context"
        )
    elif code == HTTPStatus.FORBIDDEN:
        # RBAC says `User "x" cannot ...`. No permission would help with a 403 from admission.
        if " cannot " in message:
            message += ": grant this identity that permission"
        if _BEYOND_ITS_NODE.search(message):
            message += (
                " (a node's identity is for that node alone: check --node-name;"
                " --nodes needs a ServiceAccount, as does --manage-nodes)"
            )
    return message
