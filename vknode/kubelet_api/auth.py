"""Finding out who a caller is and what they may do, as a kubelet does with its webhooks.

A caller is known by a client certificate, which the TLS handshake has checked already (`tls.py`),
or by a bearer token, which the API server reviews. The API server also reviews each access. Anybody
who can reach the port can cause a review, so reviews are both cached and limited in number.
"""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Sequence

import anyio
from aiohttp import web

from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object

TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
# An answer is cached for as many seconds as a kubelet caches it by default.
_TOKEN_TTL = 120
_ALLOWED_TTL = 300
_DENIED_TTL = 30
_CACHE_SIZE = 1024
_ENTRIES_PER_NODE = 4
_REVIEWS_AT_ONCE = 4  # so that unknown callers cannot starve the agent's other requests
_MOST_WAITING_TOKENS = 64


class Authorizer:
    """The authorizer checks callers. It refuses one by raising the HTTP error to answer with."""

    def __init__(self, client: Client, nodes: int) -> None:
        """Prepare to check callers, with a cache that has room for this number of nodes."""
        self._client = client
        # Two caches, so that a flood of denied callers cannot evict the allowed ones.
        self._allowed = _ReviewCache(_CACHE_SIZE + _ENTRIES_PER_NODE * nodes)
        self._denied = _ReviewCache(_CACHE_SIZE)
        self._slots = {
            TOKEN_REVIEWS: anyio.Semaphore(_REVIEWS_AT_ONCE),
            ACCESS_REVIEWS: anyio.Semaphore(_REVIEWS_AT_ONCE),
        }

    async def authenticate(self, request: web.Request) -> Object:
        """Return who has sent a request, in the fields of a SubjectAccessReview's spec."""
        caller = _caller_by_certificate(request)
        if caller:
            return caller
        token = _bearer_token(request)
        if token:
            status = await self._review(TOKEN_REVIEWS, {"token": token})
            if status.get("authenticated"):
                user = dict(status["user"])
                name = user.pop("username")
                return {"user": name, **user}
        raise web.HTTPUnauthorized(text="Unauthorized")

    async def authorize(
        self, caller: Object, verb: str, node: str, subresources: Sequence[str]
    ) -> None:
        """Refuse a caller unless `verb` is allowed on at least one of the node's `subresources`."""
        for subresource in subresources:
            attributes = {
                "verb": verb,
                "version": "v1",
                "resource": "nodes",
                "name": node,
                "subresource": subresource,
            }
            status = await self._review(ACCESS_REVIEWS, caller | {"resourceAttributes": attributes})
            if status.get("allowed"):
                return
        raise web.HTTPForbidden(
            text=f"user {caller['user']!r} cannot {verb} nodes/{subresources[0]}"
        )

    async def _review(self, path: str, spec: Object) -> Object:
        """Return the status of a review, from a cache or else from the API server."""
        key = _cache_key(spec)
        cached = self._allowed.get(key) or self._denied.get(key)
        if cached:
            return cached
        slots = self._slots[path]
        if path == TOKEN_REVIEWS and slots.statistics().tasks_waiting >= _MOST_WAITING_TOKENS:
            raise web.HTTPTooManyRequests(text="too many tokens wait to be reviewed")
        try:
            async with slots:
                cached = self._allowed.get(key)  # the same review may have been ahead in the line
                if cached:
                    return cached
                review = await self._client.create(path, {"spec": spec})
        except ApiError as error:
            raise web.HTTPInternalServerError(text=f"cannot check the caller: {error}") from error
        status = dict(review["status"])
        self._remember(path, key, status)
        return status

    def _remember(self, path: str, key: bytes, status: Object) -> None:
        if status.get("allowed") or status.get("authenticated"):
            ttl = _TOKEN_TTL if path == TOKEN_REVIEWS else _ALLOWED_TTL
            self._allowed.put(key, status, ttl)
        else:
            self._denied.put(key, {"allowed": False}, _DENIED_TTL)


class _ReviewCache:
    """This cache keeps the statuses of reviews for a time. When it is full, the oldest goes."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[bytes, tuple[float, Object]] = OrderedDict()

    def get(self, key: bytes) -> Object | None:
        if key not in self._entries:
            return None
        expires_at, status = self._entries[key]
        if anyio.current_time() >= expires_at:
            return None
        return status

    def put(self, key: bytes, status: Object, ttl: float) -> None:
        expires_at = anyio.current_time() + ttl
        self._entries[key] = (expires_at, status)
        self._entries.move_to_end(key)
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)


def _cache_key(spec: Object) -> bytes:
    """Return a digest of a review's spec, so that no cache holds a token or a long key."""
    text = json.dumps(spec, sort_keys=True)
    return hashlib.sha256(text.encode()).digest()


def _caller_by_certificate(request: web.Request) -> Object | None:
    """Return the user and the groups that a request's client certificate names, if it has one."""
    certificate = request.get_extra_info("peercert") or {}
    name = ""
    groups = []
    for part in certificate.get("subject", ()):
        for key, value in part:
            if key == "commonName":
                name = value
            elif key == "organizationName":
                groups.append(value)
    if not name:
        return None
    return {"user": name, "groups": [*groups, "system:authenticated"]}


def _bearer_token(request: web.Request) -> str:
    """Return a request's bearer token, or an empty string if it has none that could be valid."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token.isascii():
        return ""
    return token.strip()
