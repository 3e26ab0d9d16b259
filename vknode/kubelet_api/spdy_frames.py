"""SPDY/3.1 framing, as much of it as Kubernetes uses. No I/O."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

FRAME_LIMIT = 1024 * 1024
HEADERS_LIMIT = 16 * 1024
_CONTROL = 0x8003
_SYN_STREAM, _SYN_REPLY, _RST_STREAM, _PING, _GOAWAY, _HEADERS = 1, 2, 3, 6, 7, 8
_FIN = 1
_CANCEL = 5
_ID = 0x7FFFFFFF

# The protocol fixes these bytes: its headers are compressed with them as the dictionary.
_WORDS = (
    "options head post put delete trace accept accept-charset accept-encoding accept-language"
    " accept-ranges age allow authorization cache-control connection content-base content-encoding"
    " content-language content-length content-location content-md5 content-range content-type date"
    " etag expect expires from host if-match if-modified-since if-none-match if-range"
    " if-unmodified-since last-modified location max-forwards pragma proxy-authenticate"
    " proxy-authorization range referer retry-after server te trailer transfer-encoding upgrade"
    " user-agent vary via warning www-authenticate method get status 200_OK version HTTP/1.1 url"
    " public set-cookie keep-alive origin"
)
DICTIONARY = b"".join(
    struct.pack(">I", len(word)) + word.replace("_", " ").encode() for word in _WORDS.split()
) + (
    b"100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505"
    b"203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request"
    b"401 Unauthorized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented"
    b"503 Service UnavailableJan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue,"
    b" Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,"
    b"application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age="
    b"gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0."
)


class ProtocolError(Exception):
    """The connection cannot go on."""


@dataclass(frozen=True)
class Opened:
    stream: int
    headers: dict[str, str]
    last: bool


@dataclass(frozen=True)
class Data:
    stream: int
    data: bytes
    last: bool


@dataclass(frozen=True)
class Reset:
    stream: int


@dataclass(frozen=True)
class Ping:
    number: int


@dataclass(frozen=True)
class GoAway:
    pass


Frame = Opened | Data | Reset | Ping | GoAway


class Decoder:
    def __init__(self) -> None:
        self._pending = bytearray()
        self._inflater = zlib.decompressobj(zdict=DICTIONARY)

    def feed(self, data: bytes) -> Iterator[Frame]:
        """The frames that are now whole. Raises ProtocolError, and nothing else."""
        self._pending += data
        while len(self._pending) >= 8:
            first, second = struct.unpack_from(">II", self._pending)
            last, length = bool(second >> 24 & _FIN), second & 0xFFFFFF
            if length > FRAME_LIMIT:
                raise ProtocolError(f"a frame is larger than {FRAME_LIMIT} bytes")
            if len(self._pending) < 8 + length:
                return
            body = bytes(self._pending[8 : 8 + length])
            del self._pending[: 8 + length]
            if first <= _ID:
                yield Data(first, body, last)
            elif first >> 16 != _CONTROL:
                raise ProtocolError("this is not SPDY version 3")
            elif frame := self._control(first & 0xFFFF, body, last):
                yield frame

    def _control(self, kind: int, body: bytes, last: bool) -> Frame | None:
        try:
            (number,) = struct.unpack_from(">I", body)
            if kind == _SYN_STREAM:
                return Opened(number & _ID, self._headers(body[10:]), last)
            if kind in (_SYN_REPLY, _HEADERS):
                self._headers(body[4:])  # unused, but later headers are compressed against them
        except (struct.error, zlib.error, UnicodeDecodeError) as error:
            raise ProtocolError(f"a control frame is malformed: {error}") from error
        frames: dict[int, Frame] = {
            _RST_STREAM: Reset(number & _ID),
            _PING: Ping(number),
            _GOAWAY: GoAway(),
        }
        return frames.get(kind)

    def _headers(self, compressed: bytes) -> dict[str, str]:
        block = self._inflater.decompress(compressed, HEADERS_LIMIT + 1)
        if len(block) > HEADERS_LIMIT:
            raise ProtocolError(f"headers are larger than {HEADERS_LIMIT} bytes")
        words, at = [], 4
        for _ in range(2 * struct.unpack_from(">I", block)[0]):
            (length,) = struct.unpack_from(">I", block, at)
            words.append(struct.unpack_from(f"{length}s", block, at + 4)[0].decode())
            at += 4 + length
        return dict(zip(map(str.lower, words[::2]), words[1::2], strict=True))


class Encoder:
    """Send its replies in the order in which they were made."""

    def __init__(self) -> None:
        self._deflater = zlib.compressobj(zdict=DICTIONARY)

    def reply(self, stream: int) -> bytes:
        no_headers = self._deflater.compress(bytes(4)) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
        return _control(_SYN_REPLY, struct.pack(">I", stream) + no_headers)


def data_frame(stream: int, data: bytes, *, last: bool = False) -> bytes:
    return struct.pack(">II", stream, last << 24 | len(data)) + data


def reset_frame(stream: int) -> bytes:
    return _control(_RST_STREAM, struct.pack(">II", stream, _CANCEL))


def ping_frame(number: int) -> bytes:
    return _control(_PING, struct.pack(">I", number))


def _control(kind: int, body: bytes) -> bytes:
    return struct.pack(">HHI", _CONTROL, kind, len(body)) + body
