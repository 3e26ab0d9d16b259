"""The filter of system calls that closes the two ways around a sandbox's namespaces.

The kernel's keyrings belong to a user, whatever the namespace, and may hold the agent's tickets.
And with a user namespace of its own, a process of root could mount the host's cgroups.

The filter is a program in classic BPF, which the kernel runs for each call. It loads one word of
the call's description at a time, and each test of that word says how many instructions to skip.
"""

import ctypes
import errno
import os
import struct
from typing import NamedTuple

from vknode.host.shim import linux


class _Numbers(NamedTuple):
    """These are the numbers by which one kind of machine knows itself and its system calls."""

    architecture: int
    clone: int
    unshare: int
    keyrings: tuple[int, int, int]
    """These are the numbers of `add_key`, `request_key` and `keyctl`."""


_MACHINES = {
    "x86_64": _Numbers(0xC000003E, clone=56, unshare=272, keyrings=(248, 249, 250)),
    "aarch64": _Numbers(0xC00000B7, clone=220, unshare=97, keyrings=(217, 218, 219)),
    "riscv64": _Numbers(0xC00000F3, clone=220, unshare=97, keyrings=(217, 218, 219)),
    "ppc64le": _Numbers(0xC0000015, clone=120, unshare=282, keyrings=(269, 270, 271)),
}
_CLONE3 = 435  # this call has the same number on every machine
_X32_CALL_BIT = 0x40000000
_CLONE_NEWUSER = 0x10000000

_INSTRUCTION = struct.Struct("HBBI")
"""This is an operation, the instructions to skip if it is true and if it is false, and a value."""
_BPF_LOAD = 0x20
_BPF_IF_EQUAL = 0x15
_BPF_IF_ANY_BIT = 0x45
_BPF_RETURN = 0x06

# These are offsets in the kernel's `seccomp_data`.
_CALL_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_FIRST_ARGUMENT_AT = 16

_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_ERRNO = 0x50000
_SECCOMP_MODE_FILTER = 2


def program(*, user_namespaces: bool) -> bytes:
    """Return the filter, which lets a process make user namespaces only if that is asked for.

    Raises OSError on an unknown kind of machine.
    """
    machine = os.uname().machine
    if machine not in _MACHINES:
        raise OSError(f"the system calls of {machine} are unknown")
    numbers = _MACHINES[machine]
    no_such_call = _return(_SECCOMP_RET_ERRNO | errno.ENOSYS)

    # The calls of another ABI have other numbers, and would slip through the tests below.
    instructions = [
        _load(_ARCHITECTURE_AT),
        _if_equal(numbers.architecture, then_skip=1),
        no_such_call,
        _load(_CALL_NUMBER_AT),
        _if_any_bit(_X32_CALL_BIT, else_skip=1),
        no_such_call,
    ]
    for number in numbers.keyrings:
        instructions += [_if_equal(number, else_skip=1), no_such_call]
    if not user_namespaces:
        instructions += [
            # The flags of clone3 cannot be read here, and libc falls back to clone.
            _if_equal(_CLONE3, else_skip=1),
            no_such_call,
            _if_equal(numbers.clone, then_skip=1),
            _if_equal(numbers.unshare, else_skip=3),
            _load(_FIRST_ARGUMENT_AT),
            _if_any_bit(_CLONE_NEWUSER, else_skip=1),
            _return(_SECCOMP_RET_ERRNO | errno.EPERM),
        ]
    instructions.append(_return(_SECCOMP_RET_ALLOW))
    return b"".join(instructions)


def install(instructions: bytes) -> None:
    """Apply a filter to this process and to all that it starts."""
    code = ctypes.create_string_buffer(instructions)
    count = len(instructions) // _INSTRUCTION.size
    sock_fprog = ctypes.create_string_buffer(struct.pack("HP", count, ctypes.addressof(code)))
    linux.prctl(linux.PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(sock_fprog))


def _load(offset: int) -> bytes:
    return _INSTRUCTION.pack(_BPF_LOAD, 0, 0, offset)


def _if_equal(value: int, *, then_skip: int = 0, else_skip: int = 0) -> bytes:
    return _INSTRUCTION.pack(_BPF_IF_EQUAL, then_skip, else_skip, value)


def _if_any_bit(bits: int, *, else_skip: int) -> bytes:
    return _INSTRUCTION.pack(_BPF_IF_ANY_BIT, 0, else_skip, bits)


def _return(verdict: int) -> bytes:
    return _INSTRUCTION.pack(_BPF_RETURN, 0, 0, verdict)
