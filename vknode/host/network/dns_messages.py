"""Reading and writing as much of a DNS message as the pod's name server needs. No I/O.

The format is that of RFC 1035, with the larger datagrams of RFC 6891. Whatever reads a message
raises ValueError if it is malformed. A name is a tuple of labels, since a label may hold any byte.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address

Name = tuple[bytes, ...]

# These are types of record.
A = 1
CNAME = 5
SRV = 33
_TXT = 16
AAAA = 28
_OPT = 41
INTERNET = 1
"""This is the class of all ordinary records."""

# These are response codes.
NO_ERROR = 0
FORMAT_ERROR = 1
SERVER_FAILURE = 2
NO_SUCH_NAME = 3
NOT_IMPLEMENTED = 4
REFUSED = 5

LONGEST_MESSAGE = 2**16 - 1
_PLAIN_DATAGRAM = 512
_LONGEST_DATAGRAM = 4096
_LONGEST_LABEL = 63
_LONGEST_NAME = 255
_TTL = 5

# These are parts of a header's flags.
_IS_RESPONSE = 0x8000
_OPERATION = 0x7800
_AUTHORITATIVE = 0x0400
_TRUNCATED = 0x0200
_RECURSION_DESIRED = 0x0100
_RECURSION_AVAILABLE = 0x0080
_CODE = 0x000F

_HEADER = struct.Struct(">6H")
"""This is the id, the flags, and the number of entries in each of the four sections."""
_QUESTION = struct.Struct(">2H")
"""This follows a question's name: the type and the class."""
_RECORD = struct.Struct(">2HIH")
"""This follows a record's name: the type, the class, the time to live and the data's length."""
_SERVER = struct.Struct(">3H")
"""This precedes the target of an SRV record: the priority, the weight and the port."""
_POINTER = struct.Struct(">H")
_POINTER_BITS = 0xC000
_NAME_OF_QUESTION = _POINTER.pack(_POINTER_BITS | _HEADER.size)
_EQUAL_WEIGHT = 100


@dataclass(frozen=True)
class DnsQuery:
    """This is a query with its one question."""

    identifier: int
    flags: int
    name: Name
    kind: int
    record_class: int
    datagram_size: int | None
    """The client takes datagrams of this size. It is None for a client without EDNS."""


@dataclass(frozen=True)
class DnsRecord:
    """This is one record of an answer. No name in its data is compressed."""

    name: Name
    kind: int
    data: bytes
    ttl: int = _TTL


def name_of(text: str) -> Name:
    """Return the labels of a name in lower case. Raises ValueError if DNS cannot carry it."""
    name = tuple(text.removesuffix(".").encode().lower().split(b"."))
    has_bad_label = any(not 0 < len(label) <= _LONGEST_LABEL for label in name)
    if has_bad_label or len(encode_name(name)) > _LONGEST_NAME:
        raise ValueError(f"{text!r} is not a DNS name")
    return name


def encode_name(name: Name) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in name) + b"\0"


def address_data(address: str) -> bytes:
    return IPv4Address(address).packed


def server_data(target: str, port: int) -> bytes:
    return _SERVER.pack(0, _EQUAL_WEIGHT, port) + encode_name(name_of(target))


def is_query(message: bytes) -> bool:
    """Say whether a message deserves any answer: it has a header, and is no answer itself."""
    return len(message) >= _HEADER.size and not _flags_of(message) & _IS_RESPONSE


def is_answer_to(query: bytes, message: bytes) -> bool:
    has_same_id = message[:2] == query[:2]
    return len(message) >= _HEADER.size and has_same_id and not is_query(message)


def is_truncated(message: bytes) -> bool:
    return bool(_flags_of(message) & _TRUNCATED)


def code_of(message: bytes) -> int:
    return _flags_of(message) & _CODE


def read_query(message: bytes) -> DnsQuery:
    identifier, flags, questions, answers, authorities, additions = _unpack(_HEADER, message, 0)
    if flags & _OPERATION or questions != 1 or answers or authorities:
        raise ValueError("it is not a plain query with one question")
    name, offset = _read_name(message, _HEADER.size)
    kind, record_class = _unpack(_QUESTION, message, offset)
    datagram_size = None
    if additions:
        _, offset = _read_name(message, offset + _QUESTION.size)
        added_kind, size, _, _ = _unpack(_RECORD, message, offset)
        if added_kind == _OPT:  # such a record has the size in place of a class
            datagram_size = min(max(size, _PLAIN_DATAGRAM), _LONGEST_DATAGRAM)
    return DnsQuery(identifier, flags, name, kind, record_class, datagram_size)


def read_answers(message: bytes) -> list[DnsRecord]:
    """Return the answers in a response, as far as they are of a type that is known here."""
    _, _, questions, answers, _, _ = _unpack(_HEADER, message, 0)
    offset = _HEADER.size
    for _ in range(questions):
        _, offset = _read_name(message, offset)
        offset += _QUESTION.size

    records = []
    for _ in range(answers):
        name, offset = _read_name(message, offset)
        kind, _, ttl, length = _unpack(_RECORD, message, offset)
        start = offset + _RECORD.size
        offset = start + length
        if kind in (A, AAAA, _TXT):
            records.append(DnsRecord(name, kind, message[start:offset], ttl))
        elif kind in (CNAME, SRV):
            target_at = start + _SERVER.size if kind == SRV else start
            target, _ = _read_name(message, target_at)
            data = message[start:target_at] + encode_name(target)
            records.append(DnsRecord(name, kind, data, ttl))
    return records


def write_query(identifier: int, name: Name, kind: int) -> bytes:
    header = _HEADER.pack(identifier, _RECURSION_DESIRED, 1, 0, 0, 0)
    return header + encode_name(name) + _QUESTION.pack(kind, INTERNET)


def write_response(
    query: DnsQuery, code: int, records: Sequence[DnsRecord] = (), *, over_tcp: bool
) -> bytes:
    """Return a response with as many of the records as fit. It says so if that is not all."""
    question = encode_name(query.name) + _QUESTION.pack(query.kind, query.record_class)
    additions = []
    if query.datagram_size:
        additions.append(encode_name(()) + _RECORD.pack(_OPT, _LONGEST_DATAGRAM, 0, 0))
    limit = LONGEST_MESSAGE if over_tcp else query.datagram_size or _PLAIN_DATAGRAM
    room = limit - _HEADER.size - len(question) - sum(map(len, additions))

    flags = _response_flags(query.flags, code) | _AUTHORITATIVE
    answers = []
    for record in records:
        name = _NAME_OF_QUESTION if record.name == query.name else encode_name(record.name)
        fields = _RECORD.pack(record.kind, INTERNET, record.ttl, len(record.data))
        answer = name + fields + record.data
        room -= len(answer)
        if room < 0:
            flags |= _TRUNCATED
            break
        answers.append(answer)
    header = _HEADER.pack(query.identifier, flags, 1, len(answers), 0, len(additions))
    return b"".join([header, question, *answers, *additions])


def write_rejection(message: bytes) -> bytes:
    """Return the response to a message that `is_query`, but that `read_query` cannot read."""
    identifier, flags, *_ = _HEADER.unpack_from(message)
    code = NOT_IMPLEMENTED if flags & _OPERATION else FORMAT_ERROR
    return _HEADER.pack(identifier, _response_flags(flags, code), 0, 0, 0, 0)


def _response_flags(of_query: int, code: int) -> int:
    repeated = of_query & (_OPERATION | _RECURSION_DESIRED)
    return _IS_RESPONSE | _RECURSION_AVAILABLE | repeated | code


def _flags_of(message: bytes) -> int:
    _, flags, *_ = _unpack(_HEADER, message, 0)
    return flags


def _unpack(layout: struct.Struct, message: bytes, offset: int) -> tuple[int, ...]:
    if offset + layout.size > len(message):
        raise ValueError("the message ends too early")
    return layout.unpack_from(message, offset)


def _read_name(message: bytes, offset: int) -> tuple[Name, int]:
    """Return the name at an offset, and the offset of what follows it."""
    labels: list[bytes] = []
    size = 1
    end = None
    for _ in range(_LONGEST_NAME):  # pointers may form a loop
        if offset >= len(message) or size > _LONGEST_NAME:
            break
        length = message[offset]
        if not length:
            return tuple(labels), end or offset + 1
        if length <= _LONGEST_LABEL:
            labels.append(message[offset + 1 : offset + 1 + length])
            size += 1 + length
            offset += 1 + length
            continue
        (pointer,) = _unpack(_POINTER, message, offset)
        if pointer < _POINTER_BITS:
            break
        end = end or offset + _POINTER.size
        offset = pointer - _POINTER_BITS
    raise ValueError("the message has a malformed name")
