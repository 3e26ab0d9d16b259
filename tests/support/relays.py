"""Ways to the API server: an HTTP proxy, a SOCKS5 proxy, and a front with a certificate of its own.

Whatever host a client asks for, they connect only to 127.0.0.1.
"""

import asyncio
import base64
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from tests.support.proxy import Proxy
from vknode.system import pki

LOGIN = "me:s3cret"


def intermediate(root):
    """A CA that `root` has signed."""
    pair, now = pki.issue("intermediate"), datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=root.certificate.subject,
        subject_name=pair.certificate.subject,
        public_key=pair.key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(hours=1),
        not_valid_after=now + timedelta(days=1),
    ).add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    return pki.KeyPair(pair.key, builder.sign(root.key, hashes.SHA256()))


class Relays:
    """This runs one of each. `front`, `http` and `socks` are their ports."""

    def __init__(self, api_port):
        self.used = set()
        """These are the names of the relays that have carried a connection."""
        self.root = pki.issue("root")
        self.intermediate = intermediate(self.root)
        self.leaf = pki.issue("front", issuer=self.intermediate, addresses=["127.0.0.1"])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        chain = self.leaf.certificate_pem + self.intermediate.certificate_pem
        with pki.as_file(chain) as certificate, pki.as_file(self.leaf.key_pem) as key:
            tls.load_cert_chain(certificate, key)
        self._proxies = [_Front(api_port, tls=tls), _HttpProxy(self), _SocksProxy(self)]
        self.front, self.http, self.socks = (proxy.port for proxy in self._proxies)

    def close(self):
        for proxy in self._proxies:
            proxy.close()


class _Front(Proxy):
    """This ends the client's TLS, and begins its own to the API server."""

    async def _connect(self, reader, writer):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
        return await asyncio.open_connection("127.0.0.1", self._upstream_port, ssl=tls)


class _ForwardProxy(Proxy):
    """This connects to the port that each client asks for, and notes its use."""

    def __init__(self, relays):
        super().__init__(upstream_port=None)
        self._relays = relays


class _HttpProxy(_ForwardProxy):
    async def _connect(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        has_login = base64.b64encode(LOGIN.encode()) in head
        self._relays.used.add("http with a login" if has_login else "http")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        port = int(head.split()[1].split(b":")[-1])
        return await asyncio.open_connection("127.0.0.1", port)


class _SocksProxy(_ForwardProxy):
    async def _connect(self, reader, writer):
        async def counted():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await reader.readexactly(1)
        login = b""
        if 2 in await counted():  # the method with a name and a password
            writer.write(b"\5\2")
            await reader.readexactly(1)
            login = await counted() + b":" + await counted()
        writer.write(b"\1\0" if login else b"\5\0")
        is_name = (await reader.readexactly(4))[3] == 3
        await (counted() if is_name else reader.readexactly(4))
        port = int.from_bytes(await reader.readexactly(2))
        self._relays.used.add("socks with a login" if login == LOGIN.encode() else "socks")
        writer.write(b"\5\0\0\1" + bytes(6))
        return await asyncio.open_connection("127.0.0.1", port)
