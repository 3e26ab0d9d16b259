"""The server of `relay.py`, on a compute node. It needs only Python itself.

Each request is a number of bytes to read, which follow it, and a number of bytes to send back.
"""

import socket
import struct
import threading
from contextlib import suppress

PORT = 8080
REQUEST = struct.Struct("!QQ")
_BLOCK = memoryview(bytes(256 * 1024))


def send_zeros(connection, count, first=b""):
    """What is small goes in one write."""
    head = min(count, len(_BLOCK))
    connection.sendall(first + _BLOCK[:head])
    for start in range(head, count, len(_BLOCK)):
        connection.sendall(_BLOCK[: count - start])


def discard(connection, count, buffer):
    while count:
        received = connection.recv_into(buffer, min(count, len(buffer)))
        if not received:
            raise ConnectionError(f"{count} bytes are missing")
        count -= received


def new_buffer():
    return bytearray(len(_BLOCK))


def _serve(connection):
    buffer = new_buffer()
    with connection, suppress(ConnectionError, struct.error):
        while True:
            to_read, to_send = REQUEST.unpack(connection.recv(REQUEST.size, socket.MSG_WAITALL))
            discard(connection, to_read, buffer)
            send_zeros(connection, to_send)


def _accept(listener):
    while True:
        connection, _ = listener.accept()
        threading.Thread(target=_serve, args=[connection]).start()


if __name__ == "__main__":
    tcp = socket.create_server(("", PORT))
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _accept(tcp)
