"""This module gets service-account tokens that are bound to a pod, and says when to refresh them.

`resolver.py` keeps each pod's tokens, and `volumes.py` puts them into its projected volumes.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

import structlog

from vknode.kube.client import Client
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.objects import Object, name_of, uid_of
from vknode.system import clock

log = structlog.get_logger()

# As on a kubelet, a token is refreshed after this share of its life, or after a day at the latest.
_SHARE_OF_LIFE = 0.8
_DAY = 24 * 3600
_RETRY = 10  # the least time between two requests for the same token
_DEFAULT_LIFE = 3600


class TokenSpec(NamedTuple):
    """This is what a projection asks of a token. Projections that ask the same share one."""

    audience: str
    seconds: int

    @classmethod
    def of(cls, projection: Object) -> "TokenSpec":
        audience = projection.get("audience", "")
        seconds = projection.get("expirationSeconds", _DEFAULT_LIFE)
        return cls(audience, seconds)


@dataclass(frozen=True, slots=True)
class Token:
    """This is a token that the API server has issued, with the time when it needs refreshing."""

    text: str = field(repr=False)
    issued: clock.Now
    refresh_after: float
    """The token is due for a refresh this many seconds after `issued`."""

    @property
    def refresh_at(self) -> float:
        """Return when to refresh the token, by the event loop's clock. A suspend brings it near."""
        now = clock.read()
        return now.monotonic + self.refresh_after - now.since(self.issued)

    @property
    def is_due(self) -> bool:
        return clock.read().since(self.issued) >= self.refresh_after


async def fresh_token(
    client: Client, manifest: Object, spec: TokenSpec, old: Token | None
) -> Token:
    """Return `old` until it is due for a refresh, and then a new token.

    If the refresh fails, `old` is kept a little longer. With no old token, this raises ApiError.
    """
    now = clock.read()
    if old and not old.is_due:
        return old
    namespace = manifest["metadata"]["namespace"]
    account = manifest["spec"].get("serviceAccountName", "default")
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
    try:
        answer = await client.create(path, _token_request(manifest, spec))
    except ApiError as error:
        if old:
            log.warning("token.refresh_failed", pod=name_of(manifest), error=str(error))
            return replace(old, issued=now, refresh_after=_RETRY)
        if isinstance(error, NotFound):
            raise NotFound(404, f'no token for serviceAccount "{account}": {error}') from error
        raise
    status = answer["status"]
    return Token(status["token"], now, _refresh_after(status, spec))


def _token_request(manifest: Object, spec: TokenSpec) -> Object:
    audiences = [spec.audience] if spec.audience else []
    return {
        "spec": {
            "audiences": audiences,
            "expirationSeconds": spec.seconds,
            "boundObjectRef": {
                "apiVersion": "v1",
                "kind": "Pod",
                "name": name_of(manifest),
                "uid": uid_of(manifest),
            },
        }
    }


def _refresh_after(status: Object, spec: TokenSpec) -> float:
    """Return after how many seconds a token that has just been issued is to be refreshed."""
    # The server may shorten the life that we asked for, and its clock may differ from ours.
    expires = datetime.fromisoformat(status["expirationTimestamp"])
    granted = (expires - clock.now()).total_seconds()
    life = min(granted, spec.seconds)
    seconds = min(_SHARE_OF_LIFE * life, _DAY)
    return max(_RETRY, seconds)
