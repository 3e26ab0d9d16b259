"""Telling the operator when a caller refuses our serving certificate.

The caller's own error, such as that of `kubectl logs`, speaks only of x509 and names no way out.
Only the agent knows where its certificate came from, and so what would make the caller accept it.
"""

import math
import ssl
from collections.abc import Callable

import anyio
import structlog

from vknode.kubelet_api.csr import CertificateRequests
from vknode.kubelet_api.tls import TlsOptions

log = structlog.get_logger()

SIGNED_CERTIFICATE = "the chart's signedCertificate=true, or --rotate-server-certificates"
# The TLS alerts with which a client refuses a certificate. OpenSSL puts a protocol before each.
_ALERTS = (
    "ALERT_BAD_CERTIFICATE",
    "ALERT_CERTIFICATE_EXPIRED",
    "ALERT_CERTIFICATE_UNKNOWN",
    "ALERT_UNKNOWN_CA",
)
_REPEAT_AFTER = 600


class Distrust:
    """This turns refused handshakes into a log line and a Warning, each of which has the remedy."""

    def __init__(
        self, options: TlsOptions, requests: CertificateRequests, warn: Callable[[str, str], None]
    ) -> None:
        self._options = options
        self._requests = requests
        self._warn = warn
        self._last_remedy = ""
        self._quiet_until = -math.inf

    def notice(self, caller: str, error: OSError) -> None:
        """Take in a failed handshake. Anybody can cause one, so a repeat is seldom reported."""
        if not _refuses_our_certificate(error):
            return
        remedy = self._remedy()
        now = anyio.current_time()
        if remedy == self._last_remedy and now < self._quiet_until:
            return
        self._last_remedy = remedy
        self._quiet_until = now + _REPEAT_AFTER
        log.warning("certificate.refused", caller=caller, hint=remedy)
        self._warn(
            "CertificateRefused",
            f"{caller} refuses the node's serving certificate. If that is the API server or"
            f" metrics-server, kubectl logs, exec or top fail: {remedy}",
        )

    def _remedy(self) -> str:
        """Say what the operator should do, which depends on where the certificate comes from."""
        if self._options.cert_file:
            return (
                "--tls-cert-file must be valid for the node's address, and signed by the CA in the"
                " API server's --kubelet-certificate-authority"
            )
        if not self._options.rotate:
            return f"it is self-signed; have the cluster sign one, with {SIGNED_CERTIFICATE}"
        if self._requests.obstacle:
            return self._requests.obstacle
        return (
            f"the caller does not trust the signer {self._requests.signer}; choose another with"
            " --certificate-signer, or use --tls-cert-file"
        )


def _refuses_our_certificate(error: OSError) -> bool:
    return isinstance(error, ssl.SSLError) and str(error.reason).endswith(_ALERTS)
