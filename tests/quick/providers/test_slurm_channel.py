"""The frames of a job's channel, and its handshake on loopback with the test as one of its ends."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from vknode.providers.slurm.formats import frames, handshake
from vknode.providers.slurm.formats.frames import Frame, FrameKind
from vknode.providers.slurm.job import bridge
from vknode.providers.slurm.login.callback import meet_bridge

PATIENCE = 30


@pytest.mark.parametrize("step", [1, 7, 5000, 2**20])
def test_frames_are_found_however_the_bytes_are_cut(step):
    sent = [Frame(FrameKind.DATA, size, os.urandom(size)) for size in (0, 1, 9000, 13, 4095, 0)]
    wire = frames.ByteQueue()
    for frame in sent:
        wire.append_frame(frame)
    decoder = frames.FrameDecoder()
    found = []
    while wire.size:
        found += decoder.feed(wire.take(step))
    assert found == sent


def test_text_is_not_taken_for_a_frame():
    with pytest.raises(ValueError, match="too long"):
        frames.FrameDecoder().feed(b"The epilog says goodbye\n")


def test_stalled_streams_stay_within_the_shared_window_and_leave_room_for_another():
    shared = frames.SharedWindow()
    windows = [frames.SendWindow(shared) for _ in range(1000)]
    for window in windows:
        assert window.room() >= frames.LEAST_WINDOW
        while window.room():
            window.count_sent(window.room())
    assert shared.unread <= frames.SHARED_WINDOW + len(windows) * frames.LEAST_WINDOW
    for window in windows:
        window.release()
    assert windows[0].room() == frames.LARGEST_PIECE


@pytest.fixture
def helper():
    """Yields a file on which the test speaks as `srun`, and the future of `meet_bridge`."""
    ours, theirs = socket.socketpair()
    ours.settimeout(PATIENCE)
    with theirs, ThreadPoolExecutor(1) as thread, ours, ours.makefile("rwb", 0) as srun:
        yield srun, thread.submit(meet_bridge, theirs.fileno(), theirs.fileno())


def test_the_helper_takes_only_the_caller_that_has_the_proof(helper):
    srun, meeting = helper
    srun.write(b"a prolog's text\n" + handshake.GREETING + b"127.0.0.1\n")
    invitation = handshake.Invitation.decode(srun.readline())
    address = ("127.0.0.1", invitation.port)
    with ExitStack() as stack:
        _silent, slow, wrong, right = (
            stack.enter_context(socket.create_connection(address, PATIENCE)) for _ in range(4)
        )
        slow.sendall(b"h")
        wrong.sendall(bytes(handshake.PROOF_SIZE))
        assert wrong.recv(100) == b""
        right.sendall(invitation.bridge_proof)
        assert right.recv(100) == invitation.helper_proof
        srun.write(handshake.DIRECT + b"\n")
        direct = stack.enter_context(meeting.result(PATIENCE))
        assert direct.getpeername() == right.getsockname()
        assert direct.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize("address", [b"", b"0.0.0.0", b"no address"])
def test_the_helper_listens_nowhere_unless_it_is_told_one_address(helper, address):
    srun, meeting = helper
    srun.write(handshake.GREETING + address + b"\n")
    assert srun.readline() == b"\n"
    srun.write(handshake.STDIO + b"\n")
    assert meeting.result(PATIENCE) is None


@pytest.mark.parametrize(("proof", "way"), [(b"h", handshake.DIRECT), (b"x", handshake.STDIO)])
def test_the_bridge_uses_only_a_listener_that_has_the_proof(proof, way):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(
            [sys.executable, "-I", "-S", bridge.__file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1"},
        ) as program,
    ):
        size = handshake.PROOF_SIZE
        invitation = handshake.Invitation(listener.getsockname()[1], b"b" * size, b"h" * size)
        program.stdin.write(invitation.encode() + b"\n")
        listener.settimeout(PATIENCE)
        connection, _ = listener.accept()
        with connection:
            assert connection.recv(100) == invitation.bridge_proof
            connection.sendall(proof * size)
            said = [program.stdout.readline() for _ in range(3)]
        assert said[-1] == way + b"\n"
    assert program.returncode == 0
