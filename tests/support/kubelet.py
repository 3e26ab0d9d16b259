"""A direct client of the kubelet port."""

import http.client
import ssl
from contextlib import closing

from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import tls_of


class Kubelet:
    def __init__(self, port, kubeconfig=None, token=None):
        self.port, self.tls = (
            port,
            tls_of(kubeconfig) if kubeconfig else ssl.create_default_context(),
        )
        self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def connect(self):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls, timeout=30)

    def get(self, path):
        with closing(self.connect()) as server:
            server.request("GET", path, headers=self._headers)
            response = server.getresponse()
            return response.status, response.read().decode()

    def certificate(self):
        with closing(self.connect()) as server:
            server.connect()
            return server.sock.getpeercert(binary_form=True)


def samples(text):
    """By name and container."""
    families = text_string_to_metric_families(text)
    return {(s.name, s.labels.get("container")): s for family in families for s in family.samples}
