import struct
import zlib
from contextlib import suppress

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vknode.kubelet_api import spdy_frames as frames
from vknode.kubelet_api.spdy import STREAM_LIMIT, Spdy
from vknode.kubelet_api.spdy_frames import Data, Decoder, Opened, Ping, ProtocolError, Reset

IDS, WORDS = st.integers(1, 2**31 - 1), st.text("abc-é", max_size=8)
FRAMES = st.lists(
    st.builds(Opened, IDS, st.dictionaries(WORDS, WORDS), st.booleans())
    | st.builds(Data, IDS, st.binary(), st.booleans())
    | st.builds(Reset, IDS)
    | st.builds(Ping, IDS)
)


def encoded(sent):
    """As a client would write them."""
    deflater = zlib.compressobj(zdict=frames.DICTIONARY)

    def one(frame):
        match frame:
            case Opened(stream, headers, last):
                words = [word.encode() for pair in headers.items() for word in pair]
                block = len(headers).to_bytes(4) + b"".join(len(w).to_bytes(4) + w for w in words)
                body = struct.pack(">I6x", stream) + deflater.compress(block)
                body += deflater.flush(zlib.Z_SYNC_FLUSH)
                return b"\x80\x03\x00\x01" + bytes([last]) + len(body).to_bytes(3) + body
            case Data(stream, data, last):
                return frames.data_frame(stream, data, last=last)
            case Reset(stream):
                return frames.reset_frame(stream)
        return frames.ping_frame(frame.number)

    return b"".join(map(one, sent))


def decoded(data, random):
    decoder, found = Decoder(), []
    with suppress(ProtocolError):
        while data:
            size = random.randint(1, 20)
            for frame in decoder.feed(data[:size]):
                found.append(frame)
            data = data[size:]
    return found


def test_the_dictionary_is_the_protocols():
    assert (len(frames.DICTIONARY), zlib.adler32(frames.DICTIONARY)) == (1423, 0xE3C6A7C2)


@given(FRAMES, st.randoms(use_true_random=True))
def test_frames_survive_any_chunking(sent, random):
    assert decoded(encoded(sent), random) == sent


@given(FRAMES, st.binary(), st.randoms(use_true_random=True))
def test_any_bytes_give_the_same_frames_or_a_protocol_error(sent, noise, random):
    data = bytearray(encoded(sent) + noise)
    for _ in range(random.randint(0, 3) if data else 0):
        data[random.randrange(len(data))] = random.randrange(256)
    assert decoded(data, random) == decoded(data, random)


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">II", 1, frames.FRAME_LIMIT + 1),
        encoded([Opened(1, {"a": "b" * 10**7}, False)]),
    ],
    ids=["frame", "headers"],
)
def test_what_is_too_large_is_refused_before_it_is_held(data):
    with pytest.raises(ProtocolError, match="larger than"):
        list(Decoder().feed(data))


class Transport:
    def __init__(self):
        self.written, self.reading = [], True
        self.write, self.get_protocol, self.close = self.written.append, object, tuple
        self.is_closing, self.get_write_buffer_size = bool, int

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True


async def test_streams_past_the_limit_are_reset():
    link = Spdy(transport := Transport())
    link.data_received(encoded(Opened(2 * n + 1, {}, False) for n in range(STREAM_LIMIT + 1)))
    assert link.arrivals.statistics().current_buffer_used == STREAM_LIMIT
    assert transport.written[-1] == frames.reset_frame(2 * STREAM_LIMIT + 1)
    link.close()


async def test_reading_pauses_while_too_much_is_unread_and_data_keeps_a_link_from_idling():
    link = Spdy(transport := Transport())
    link.data_received(encoded([Opened(1, {}, False), *[Data(1, bytes(2**19), False)] * 2]))
    _, channel = await link.arrivals.receive()
    assert not transport.reading
    await channel.receive()
    assert transport.reading
    await anyio.sleep(30)
    await channel.send(b"x")
    await link.wait_idle(60)
    assert anyio.current_time() == 90
    link.close()
