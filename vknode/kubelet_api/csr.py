"""Getting a serving certificate from one of the cluster's signers, and renewing it.

The agent creates a CertificateSigningRequest for a new key, and polls it until it is signed. Each
request needs an approval. The agent gives it itself if RBAC allows that, so that a failover needs
nobody's help. Otherwise it logs the command with which a person can. Until the first certificate
comes, `tls.py` serves a self-signed one.
"""

import base64
from collections.abc import Callable, Sequence
from http import HTTPStatus

import anyio
import structlog
from cryptography import x509

from vknode.concurrency.backoff import Backoff
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.objects import Object, conditions_of, name_of
from vknode.system import clock, pki
from vknode.telemetry.failures import FailureLog

log = structlog.get_logger()

REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
_RENEW_AT = 0.7  # of the time that a new certificate has left
_LEAST_INTERVAL = 10
_LONGEST_RETRY_DELAY = 3600
_POLL_DELAYS = (0.2, 10)  # the first and the longest
_NODE_NAME_LIMIT = 40  # keeps within the 58 characters that count in a `generateName`
_POLLS_BEFORE_HINT = 5  # of a request that is approved, and still not signed


class Refused(Exception):
    """A certificate request will never be signed: it was denied, has failed or was deleted."""


def default_signer(vendor: str) -> str:
    """Return the signer of serving certificates in a cluster from this vendor."""
    if vendor == "eks":  # which signs `kubelet-serving` requests only for its own machines
        return "beta.eks.amazonaws.com/app-serving"
    return "kubernetes.io/kubelet-serving"


async def may_approve(client: Client, signer: str) -> bool:
    """Ask whether we may approve requests for a signer, which takes two permissions."""
    group = {"group": "certificates.k8s.io"}
    write = {"verb": "update", "resource": "certificatesigningrequests", "subresource": "approval"}
    if not await client.is_allowed(group | write):
        return False
    domain, _, _ = signer.partition("/")
    for name in (signer, f"{domain}/*"):
        approve = {"verb": "approve", "resource": "signers", "name": name}
        if await client.is_allowed(group | approve):
            return True
    return False


class CertificateRequests:
    """This makes one node's certificate requests, one after another, while `rotate` runs."""

    def __init__(self, client: Client, node: str, addresses: Sequence[str], signer: str) -> None:
        self._client = client
        self._node = node
        self._addresses = addresses
        self.signer = signer
        self.obstacle = "its first request is under way, so try again"
        """This says why the latest request is unsigned, with the way out, or else is empty."""

    async def rotate(self, use: Callable[[tuple[bytes, bytes]], None]) -> None:
        """Keep `use` supplied with a current certificate chain and its key."""
        failures = FailureLog("certificate.request")
        backoff = Backoff(_LEAST_INTERVAL, _LONGEST_RETRY_DELAY)
        while True:
            key, request = pki.request(f"system:node:{self._node}", "system:nodes", self._addresses)
            try:
                csr = await self._submit(request)
                chain = await self._wait_until_signed(csr)
            except (ApiError, Refused) as error:
                self.obstacle = f"its request failed: {error}"
                failures.failed(str(error))
                await anyio.sleep(backoff.delay())
                continue
            use((chain, key))
            self.obstacle = ""
            failures.succeeded()
            backoff.reset()
            certificate, *_ = x509.load_pem_x509_certificates(chain)
            expires = certificate.not_valid_after_utc
            log.info("certificate.issued", expires=expires.isoformat())
            lifetime = (expires - clock.now()).total_seconds()
            await clock.sleep_through_suspend(max(_LEAST_INTERVAL, _RENEW_AT * lifetime))

    async def _submit(self, request: bytes) -> Object:
        """Create a CertificateSigningRequest and return it. Approve it, or ask a person to."""
        spec = {
            "signerName": self.signer,
            "usages": ["digital signature", "server auth"],
            "request": base64.b64encode(request).decode(),
        }
        short_name = self._node[:_NODE_NAME_LIMIT].rstrip(".")
        metadata = {"generateName": f"vknode-{short_name}-"}
        is_ours_to_approve = await may_approve(self._client, self.signer)
        csr = await self._client.create(REQUESTS, {"metadata": metadata, "spec": spec})
        if is_ours_to_approve:
            await self._approve(csr)
        else:
            command = f"kubectl certificate approve {name_of(csr)}"
            self.obstacle = f"its request waits for `{command}`"
            log.warning("certificate.unapproved", hint=command)
        return csr

    async def _approve(self, csr: Object) -> None:
        approval = {
            "type": "Approved",
            "status": "True",
            "reason": "SelfApproved",
            "message": f"The agent of node {self._node} may approve its own requests",
        }
        approved = csr | {"status": {"conditions": [approval]}}
        try:
            await self._client.replace(f"{REQUESTS}/{name_of(csr)}/approval", approved)
        except Conflict:
            log.info("certificate.decided_by_another", request=name_of(csr))

    async def _wait_until_signed(self, csr: Object) -> bytes:
        """Poll a request until it has a certificate chain, and return that, or raise Refused."""
        name = name_of(csr)
        backoff = Backoff(*_POLL_DELAYS)
        approved_polls = 0
        while not csr["status"].get("certificate"):
            conditions = conditions_of(csr)
            for verdict in ("Denied", "Failed"):
                if verdict in conditions:
                    message = conditions[verdict].get("message", "")
                    raise Refused(f"request {name}: {verdict}: {message}")
            if "Approved" in conditions:
                approved_polls += 1
            if approved_polls == _POLLS_BEFORE_HINT:
                self._report_unsigned(name)
            await anyio.sleep(backoff.delay())
            csr = await self._read_again(csr)
        return base64.b64decode(csr["status"]["certificate"])

    def _report_unsigned(self, name: str) -> None:
        self.obstacle = (
            f"{self.signer} does not sign the approved request {name}: choose another"
            " --certificate-signer, or use --tls-cert-file instead"
        )
        log.warning("certificate.unsigned", request=name, hint=self.obstacle)

    async def _read_again(self, csr: Object) -> Object:
        """Return a request as it is now, or as it was if the read fails for a passing reason."""
        name = name_of(csr)
        try:
            return await self._client.get(f"{REQUESTS}/{name}")
        except NotFound:
            raise Refused(f"request {name} was deleted before it was signed") from None
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN:
                raise
            return csr
