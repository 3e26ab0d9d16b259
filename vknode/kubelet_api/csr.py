"""A serving certificate from the cluster's own signer. Someone must approve each request."""

import base64
from collections.abc import Callable, Sequence

import anyio
import structlog
from cryptography import x509

from vknode import clock, pki
from vknode.concurrency.backoff import Backoff
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.objects import conditions_of, name_of
from vknode.telemetry.failures import FailureLog

log = structlog.get_logger()

REQUESTS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
_RENEW_AT = 0.7
_LEAST_INTERVAL = 10
_UNSIGNED = "the cluster may not sign these for a virtual node: use --tls-cert-file instead"


class Refused(Exception):
    pass


async def rotate_certificate(
    client: Client, node: str, addresses: Sequence[str], use: Callable[[tuple[bytes, bytes]], None]
) -> None:
    failures, backoff = FailureLog("certificate.request"), Backoff(_LEAST_INTERVAL, 3600)
    while True:
        key, request = pki.request(f"system:node:{node}", "system:nodes", addresses)
        try:
            chain = await _signed(client, node, request)
        except (ApiError, Refused) as error:
            failures.failed(str(error))
            await anyio.sleep(backoff.delay())
            continue
        use((chain, key))
        failures.succeeded()
        backoff.reset()
        expires = x509.load_pem_x509_certificates(chain)[0].not_valid_after_utc
        log.info("certificate.issued", expires=expires.isoformat())
        await anyio.sleep(max(_LEAST_INTERVAL, _RENEW_AT * (expires - clock.now()).total_seconds()))


async def _signed(client: Client, node: str, request: bytes) -> bytes:
    spec = {
        "signerName": "kubernetes.io/kubelet-serving",
        "usages": ["digital signature", "server auth"],
        "request": base64.b64encode(request).decode(),
    }
    metadata = {"generateName": f"vknode-{node[:40].rstrip('.')}-"}
    csr = await client.create(REQUESTS, {"metadata": metadata, "spec": spec})
    name, backoff = name_of(csr), Backoff(0.5, 10)
    log.warning("certificate.unapproved", hint=f"kubectl certificate approve {name}")
    approved_polls = 0
    while not (certificate := csr["status"].get("certificate")):
        conditions = conditions_of(csr)
        for kind in conditions.keys() & {"Denied", "Failed"}:
            raise Refused(f"request {name}: {kind}: {conditions[kind].get('message', '')}")
        approved_polls += "Approved" in conditions
        if approved_polls == 3:
            log.warning("certificate.unsigned", request=name, hint=_UNSIGNED)
        await anyio.sleep(backoff.delay())
        try:
            csr = await client.get(f"{REQUESTS}/{name}")
        except NotFound:
            raise Refused(f"request {name} was deleted before it was signed") from None
        except ApiError as error:
            if error.code == 403:
                raise
    return base64.b64decode(certificate)
