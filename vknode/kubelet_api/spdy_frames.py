"""SPDY/3.1 framing, as much of it as Kubernetes uses. The I/O is in `spdy.py`.

Each frame begins with two big-endian words of 32 bits:

    a data frame:     0 | stream (31 bits)             flags (8) | length of the body (24)
    a control frame:  1 | version (15) | type (16)     flags (8) | length of the body (24)

The headers of all frames in one direction form a single zlib stream. So every block of headers must
be inflated, in order, even if nothing in it is wanted. Kubernetes does not use SPDY's flow control
or its settings, so those frames are skipped.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

FRAME_LIMIT = 1024 * 1024
HEADERS_LIMIT = 16 * 1024

_WORD = struct.Struct(">I")
_FRAME_START = struct.Struct(">II")
_CONTROL_BIT = 0x80000000
_CONTROL_VERSION_3 = 0x8003  # the upper half of a control frame's first word
_TYPE_MASK = 0xFFFF
_STREAM_MASK = 0x7FFFFFFF
_LENGTH_MASK = 0xFFFFFF
_FIN_FLAG = 0x01000000  # in the second word: the sender has no more data on this stream

# These are the types of control frames.
_SYN_STREAM = 1
_SYN_REPLY = 2
_RST_STREAM = 3
_PING = 6
_GOAWAY = 7
_HEADERS = 8

_SYN_STREAM_HEADERS_AT = 10  # after two stream numbers, a priority and a slot
_OTHER_HEADERS_AT = 4  # after the stream's number
_CANCEL = 5  # the reason that we give for a reset

# The protocol fixes these bytes: its headers are compressed with them as the dictionary.
# It begins with these words, each after its length. An underscore stands for a space in a word.
_DICTIONARY_WORDS = (
    "options head post put delete trace accept accept-charset accept-encoding accept-language"
    " accept-ranges age allow authorization cache-control connection content-base content-encoding"
    " content-language content-length content-location content-md5 content-range content-type date"
    " etag expect expires from host if-match if-modified-since if-none-match if-range"
    " if-unmodified-since last-modified location max-forwards pragma proxy-authenticate"
    " proxy-authorization range referer retry-after server te trailer transfer-encoding upgrade"
    " user-agent vary via warning www-authenticate method get status 200_OK version HTTP/1.1 url"
    " public set-cookie keep-alive origin"
)
_DICTIONARY_END = (
    b"100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505"
    b"203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request"
    b"401 Unauthorized403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented"
    b"503 Service UnavailableJan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue,"
    b" Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,"
    b"application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age="
    b"gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0."
)


def _dictionary() -> bytes:
    start = b""
    for word in _DICTIONARY_WORDS.split():
        start += _WORD.pack(len(word)) + word.replace("_", " ").encode()
    return start + _DICTIONARY_END


DICTIONARY = _dictionary()


class ProtocolError(Exception):
    """The peer has broken the protocol or a limit, and the connection cannot go on."""


@dataclass(frozen=True)
class Opened:
    """The peer has opened a stream. With `last`, it will send no data on it."""

    stream: int
    headers: dict[str, str]
    last: bool


@dataclass(frozen=True)
class Data:
    """The peer has sent data on a stream. With `last`, it will send no more."""

    stream: int
    data: bytes
    last: bool


@dataclass(frozen=True)
class Reset:
    """The peer has ended a stream abruptly, in both directions."""

    stream: int


@dataclass(frozen=True)
class Ping:
    """The peer asks to have this number sent back, or is sending back one of ours."""

    number: int


@dataclass(frozen=True)
class GoAway:
    """The peer is done with the whole connection."""


Frame: TypeAlias = Opened | Data | Reset | Ping | GoAway


class Decoder:
    """A decoder turns the bytes from one peer into frames, however those bytes are cut."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._inflater = zlib.decompressobj(zdict=DICTIONARY)

    def feed(self, data: bytes) -> Iterator[Frame]:
        """Yield the frames that this data completes. Bad data raises only ProtocolError."""
        self._pending += data
        while len(self._pending) >= _FRAME_START.size:
            first_word, second_word = _FRAME_START.unpack_from(self._pending)
            length = second_word & _LENGTH_MASK
            if length > FRAME_LIMIT:
                raise ProtocolError(f"a frame is larger than {FRAME_LIMIT} bytes")
            end = _FRAME_START.size + length
            if len(self._pending) < end:
                return
            body = bytes(self._pending[_FRAME_START.size : end])
            del self._pending[:end]
            frame = self._frame(first_word, body, last=bool(second_word & _FIN_FLAG))
            if frame:
                yield frame

    def _frame(self, first_word: int, body: bytes, *, last: bool) -> Frame | None:
        """Decode one whole frame, or return None if it is of a type that needs no action."""
        if not first_word & _CONTROL_BIT:
            return Data(first_word, body, last)
        if first_word >> 16 != _CONTROL_VERSION_3:
            raise ProtocolError("this is not SPDY version 3")
        try:
            return self._control_frame(first_word & _TYPE_MASK, body, last=last)
        except (struct.error, zlib.error, UnicodeDecodeError) as error:
            raise ProtocolError(f"a control frame is malformed: {error}") from error

    def _control_frame(self, frame_type: int, body: bytes, *, last: bool) -> Frame | None:
        (number,) = _WORD.unpack_from(body)
        if frame_type == _SYN_STREAM:
            headers = self._headers(body[_SYN_STREAM_HEADERS_AT:])
            return Opened(number & _STREAM_MASK, headers, last)
        if frame_type == _RST_STREAM:
            return Reset(number & _STREAM_MASK)
        if frame_type == _PING:
            return Ping(number)
        if frame_type == _GOAWAY:
            return GoAway()
        if frame_type in (_SYN_REPLY, _HEADERS):
            # These headers are unused, but later ones are compressed against them.
            self._headers(body[_OTHER_HEADERS_AT:])
        return None

    def _headers(self, compressed: bytes) -> dict[str, str]:
        """Inflate a block of headers, which is a count and then that many names and values."""
        block = self._inflater.decompress(compressed, HEADERS_LIMIT + 1)
        if len(block) > HEADERS_LIMIT:
            raise ProtocolError(f"headers are larger than {HEADERS_LIMIT} bytes")
        (count,) = _WORD.unpack_from(block)
        offset = _WORD.size
        headers = {}
        for _ in range(count):
            name, offset = _text_at(block, offset)
            value, offset = _text_at(block, offset)
            headers[name.lower()] = value
        return headers


def _text_at(block: bytes, offset: int) -> tuple[str, int]:
    """Read a length and then a text of that length. Return the text, and the offset after it."""
    (length,) = _WORD.unpack_from(block, offset)
    start = offset + _WORD.size
    (encoded,) = struct.unpack_from(f"{length}s", block, start)  # a slice would hide a short block
    return encoded.decode(), start + length


class Encoder:
    """An encoder makes the frames that have headers. Send them in the order they were made in."""

    def __init__(self) -> None:
        self._deflater = zlib.compressobj(zdict=DICTIONARY)

    def reply(self, stream: int) -> bytes:
        """Return the frame that accepts a stream which the peer has opened."""
        no_headers = self._deflater.compress(_WORD.pack(0))
        no_headers += self._deflater.flush(zlib.Z_SYNC_FLUSH)
        return _with_control_start(_SYN_REPLY, _WORD.pack(stream) + no_headers)


def data_frame(stream: int, data: bytes, *, last: bool = False) -> bytes:
    flags = _FIN_FLAG if last else 0
    return _FRAME_START.pack(stream, flags | len(data)) + data


def reset_frame(stream: int) -> bytes:
    return _with_control_start(_RST_STREAM, _WORD.pack(stream) + _WORD.pack(_CANCEL))


def ping_frame(number: int) -> bytes:
    return _with_control_start(_PING, _WORD.pack(number))


def _with_control_start(frame_type: int, body: bytes) -> bytes:
    first_word = _CONTROL_VERSION_3 << 16 | frame_type
    return _FRAME_START.pack(first_word, len(body)) + body
