"""One exception class for each kvf_error."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._group import Group


class Error(Exception):
    """The base of kvferry's errors. `code` is the kvf_error."""

    code = 0


class InvalidError(Error, ValueError):
    """A wrong argument."""

    code = -1


class LimitError(Error, ValueError):
    """Input past a stated limit."""

    code = -2


class NoMemoryError(Error, MemoryError):
    """An allocation failed."""

    code = -3


class BusyError(Error):
    """A table is full or the thing is in use: try again later."""

    code = -4


class DuplicateRoomError(Error):
    """The room is open already, in this direction."""

    code = -5


class StaleError(Error):
    """The handle was closed."""

    code = -6


class LayoutError(Error):
    """A layout is malformed, or does not fit the peer's.

    From connect(), `group` is the rejected group, which works once the layouts fit.
    """

    code = -7
    group: Group | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A group means nothing in another process.
        return type(self), self.args


class DeadlineError(Error):
    """A transfer's deadline passed. Unlike the TimeoutError of a wait, this is final."""

    code = -9


class AbortedError(Error):
    """This side or the other aborted the transfer."""

    code = -10


class DeclinedError(Error):
    """The receiver wants nothing of the room."""

    code = -11


class MismatchError(Error):
    """The tags differ, or another group has claimed the room."""

    code = -12


class MissingError(Error):
    """Wanted rows, a room or a key are not there."""

    code = -13


class LinkError(Error):
    """The peer cannot be reached, or the link broke."""

    code = -14


class AuthError(Error):
    """The two sides do not hold the same key."""

    code = -15


class ProtocolError(Error):
    """The peer speaks another version, or sent nonsense."""

    code = -16


class TransportError(Error):
    """The transport that was asked for is not available."""

    code = -17


class ChecksumError(Error):
    """Bytes were damaged."""

    code = -18


class DeviceError(Error):
    """A GPU or NIC reported an error."""

    code = -19


class SystemCallError(Error):
    """The operating system refused."""

    code = -20


class ClosedError(Error):
    """The engine, group or store was stopped."""

    code = -21


class ForkedError(Error):
    """The handle belongs to the parent of this process."""

    code = -22


class ExpiredError(Error):
    """A lease in the store ran out."""

    code = -23


PENDING = -8
_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def make_error(code: int, message: str) -> Error:
    if code in _CLASSES:
        return _CLASSES[code](message)
    error = Error(message)
    error.code = code
    return error
