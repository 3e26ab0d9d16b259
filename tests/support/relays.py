"""Ways to the API server: an HTTP proxy, a SOCKS5 proxy, and a front with a certificate of its own.

Whatever host a client asks for, they connect only to 127.0.0.1.
"""

import asyncio
import base64
import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from vknode import pki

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
    def __init__(self, api_port):
        self.used = set()
        """The names of the relays that have carried a connection."""
        self._api_port, self._servers = api_port, []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.root = pki.issue("root")
        self.intermediate = intermediate(self.root)
        self.leaf = pki.issue("front", issuer=self.intermediate, addresses=["127.0.0.1"])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        chain = self.leaf.certificate_pem + self.intermediate.certificate_pem
        with pki.as_file(chain) as certificate, pki.as_file(self.leaf.key_pem) as key:
            tls.load_cert_chain(certificate, key)
        self.front = self._listen(self._front, ssl=tls)
        self.http, self.socks = self._listen(self._http), self._listen(self._socks)

    def close(self):
        async def close():
            for server in self._servers:
                server.close()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await asyncio.sleep(0)

        self._call(close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(10)

    def _listen(self, handshake, **options):
        async def serve(reader, writer):
            with suppress(OSError, EOFError, asyncio.CancelledError):
                answers, upstream = await handshake(reader, writer)
                await asyncio.gather(_pump(reader, upstream), _pump(answers, writer))
            writer.close()

        self._servers.append(self._call(asyncio.start_server(serve, "127.0.0.1", 0, **options)))
        return self._servers[-1].sockets[0].getsockname()[1]

    async def _front(self, reader, writer):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return await asyncio.open_connection("127.0.0.1", self._api_port, ssl=tls)

    async def _http(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        self.used.add("http with a login" if base64.b64encode(LOGIN.encode()) in head else "http")
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return await asyncio.open_connection("127.0.0.1", int(head.split()[1].split(b":")[-1]))

    async def _socks(self, reader, writer):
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
        self.used.add("socks with a login" if login == LOGIN.encode() else "socks")
        writer.write(b"\5\0\0\1" + bytes(6))
        return await asyncio.open_connection("127.0.0.1", port)


async def _pump(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()
