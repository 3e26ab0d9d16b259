"""An HTTP server that records requests byte for byte, and gives answers that no library would."""

import socketserver
import threading
from contextlib import contextmanager, suppress

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
LARGE_HEADER = b"HTTP/1.1 200 OK\r\nX-Large: %s\r\nContent-Length: 0\r\n\r\n" % (b"x" * 10_000)
HANGING_BODY = b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nthe start"
_BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\n\r\n"


def redirect(location, status=302):
    return f"HTTP/1.1 {status} Moved\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n".encode()


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            if self.rfile.peek(1)[:1] != b"G":  # as when a client begins with TLS
                self.wfile.write(_BAD_REQUEST)
            else:
                self._answer()
            self.rfile.peek(1)
            self.rfile.read()  # the client is the one to hang up

    def _answer(self):
        request = b""
        while not request.endswith(b"\r\n\r\n") and (line := self.rfile.readline()):
            request += line
        port = str(self.server.port)
        self.server.requests.append(request.decode().replace(f":{port}", ":PORT"))
        answer = self.server.answers.get(request.split()[1].decode(), OK)
        self.wfile.write(answer.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))


@contextmanager
def raw_server(host, answers=None):
    """Yields a server with `port` and `requests`. A path that is not in `answers` gets OK."""
    with socketserver.ThreadingTCPServer((host, 0), _Handler) as server:
        server.daemon_threads = True
        server.port = server.server_address[1]
        server.answers = answers or {}
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
