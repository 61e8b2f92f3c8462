"""Small messages over a link, each with one reply."""

from __future__ import annotations

import ctypes
import threading

from . import _native
from ._arguments import blob
from ._core import Core
from ._errors import PENDING
from ._native import check, lib, wait_in_slices
from ._transfers import Transfer


class Call(Transfer):
    """A request that was sent to a peer."""

    __slots__ = ("_lock",)

    def __init__(self, parent: object, core: Core) -> None:
        super().__init__(parent, core, None)
        self._lock = threading.Lock()  # the reply is only lent, until close()

    @property
    def reply(self) -> bytes:
        """The peer's answer, once the state is DONE."""
        reply, size = ctypes.c_void_p(), ctypes.c_uint64()
        with self._lock, self._core.borrow() as handle:
            check(lib.kvf_reply_get(handle[0], self._id, reply, size))
            return ctypes.string_at(reply, size.value)

    def close(self) -> None:
        with self._lock:
            super().close()


class Request:
    """A request from a peer. `peer` is one number for each link.

    `data` is None if this is no request, but word that the peer has gone.
    """

    def __init__(self, core: Core, request: _native.Request) -> None:
        self._core = core
        self._id = request.id
        self.peer: int = request.peer
        self.data = ctypes.string_at(request.bytes or 0, request.size) if request.id else None

    def reply(self, data: bytes) -> None:
        """Answers, once. It is no error if the caller has gone."""
        answer = blob("the reply", data)
        check(lib.kvf_reply(self._core.handle, self._id, answer, len(answer)))


def take_request(core: Core, timeout: float | None) -> Request | None:
    request = _native.Request()
    with core.borrow() as handle:
        code = wait_in_slices(lambda time: lib.kvf_request_read(handle[0], request, time), timeout)
        if code == PENDING:
            return None
        check(code)
        return Request(core, request)
