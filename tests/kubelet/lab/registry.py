"""The read-only part of an image registry: enough for containerd and Docker to pull."""

import base64
import json
import re
import socket
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.lab.oci import MANIFEST, config_of, digest_of, manifest_of

_TLS_HANDSHAKE = b"\x16"


def serve_registry(address, find_image, login=None):
    """Serves, for as long as this process lives, each image under every tag."""
    server = ThreadingHTTPServer(("127.0.0.1", int(address.split(":")[1])), _Handler)
    server.socket.listen(128)
    server.documents = cache(lambda name: (image := find_image(name)) and _documents(image))
    server.authorization = login and f"Basic {base64.b64encode(login.encode()).decode()}"
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _documents(image):
    """Functions that give the manifest, and each blob by its digest."""
    config = config_of(image)
    manifest = manifest_of(image)
    return {
        "manifest": lambda: manifest,
        digest_of(config): lambda: config,
        **{layer.digest: layer.path.read_bytes for layer in image.layers},
    }


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            # Clients try TLS first, and fall back when the answer is plain HTTP.
            if self.connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                self.connection.recv(2**16)
                self.connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def do_GET(self):
        authorization = self.server.authorization
        if authorization and self.headers["Authorization"] != authorization:
            return self._fail(401, "UNAUTHORIZED", {"WWW-Authenticate": 'Basic realm="lab"'})
        if not (match := re.fullmatch(r"/v2/(.+)/(manifests|blobs)/([^?]+).*", self.path)):
            return self._send(200, b"{}", {})
        name, kind, reference = match.groups()
        documents = self.server.documents(name) or {}
        if not (read := documents.get("manifest" if kind == "manifests" else reference)):
            return self._fail(404, "NAME_UNKNOWN", {})
        content, headers = read(), {}
        if kind == "manifests":
            headers = {"Content-Type": MANIFEST, "Docker-Content-Digest": digest_of(content)}
        self._send(200, content, headers)

    def do_HEAD(self):
        self.do_GET()

    def _fail(self, status, code, headers):
        body = json.dumps({"errors": [{"code": code, "message": code.lower()}]}).encode()
        self._send(status, body, {"Content-Type": "application/json", **headers})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
