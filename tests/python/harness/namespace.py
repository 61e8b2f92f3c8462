"""A network of the test's own, with nothing in it but loopback."""

import ctypes
import fcntl
import socket
import struct

import pytest

from .process import isolated

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_SET_FLAGS, _UP = 0x8914, 1


def in_own_network(function, *arguments):
    """Runs a function in a process that can reach nothing, and that nothing can reach."""
    if not isolated(_enter_and_run, function, arguments):
        pytest.skip("this user may not make a network namespace")


def _enter_and_run(function, arguments):
    libc = ctypes.CDLL(None)
    if libc.unshare(_NEW_NETWORK) and libc.unshare(_NEW_USER | _NEW_NETWORK):
        return False
    try:
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    except PermissionError:
        return False
    function(*arguments)
    return True
