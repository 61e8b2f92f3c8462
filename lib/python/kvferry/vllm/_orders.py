"""What prefill tells decode through the proxy, and what a scheduler tells its workers."""

from __future__ import annotations

import hashlib
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import InvalidError

# Routers written in Go or JavaScript read JSON numbers as doubles.
ROOM_BITS = 53
_MAX_RANKS = 1024


def prompt_tag(tokens: Sequence[int], *context: object) -> str:
    """A digest of all that a prompt's KV depends on."""
    digest = hashlib.sha256(repr(context).encode())
    digest.update(array("q", tokens))
    return digest.hexdigest()[:32]


class Ticket(NamedTuple):
    """Where the KV of a prompt's first `tokens` tokens waits."""

    room: int
    tag: str
    tokens: int
    addresses: tuple[str, ...]

    def to_params(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "kvferry": {**self._asdict(), "addresses": list(self.addresses)},
        }

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Ticket:
        """Checks every field, because they come in with an HTTP request."""
        fields = params.get("kvferry")
        if not isinstance(fields, dict):
            raise InvalidError('kv_transfer_params has no "kvferry"; does prefill use kvferry?')
        room, tag, tokens, addresses = (fields.get(name) for name in cls._fields)
        if type(room) is not int or room >> ROOM_BITS:
            raise InvalidError(f"the room is not an integer of {ROOM_BITS} bits")
        if not isinstance(tag, str) or not re.fullmatch("[0-9a-f]{32}", tag):
            raise InvalidError("the tag is not 32 hexadecimal digits")
        if type(tokens) is not int or tokens < 1:
            raise InvalidError("the number of tokens is not a positive integer")
        if not (
            isinstance(addresses, list)
            and 1 <= len(addresses) <= _MAX_RANKS
            and all(isinstance(address, str) for address in addresses)
        ):
            raise InvalidError(f"the addresses are not a list of 1 to {_MAX_RANKS} strings")
        return cls(room, tag, tokens, tuple(addresses))


class Blocks(NamedTuple):
    """Rows of one KV cache group, in the scheduler's blocks. numbers[0] begins at `first_row`."""

    group: int
    numbers: list[int]
    first_row: int
    rows: range


@dataclass
class Orders:
    """One step's work, by request id."""

    opens: dict[str, Ticket] = field(default_factory=dict)
    offers: dict[str, list[Blocks]] = field(default_factory=dict)
    loads: dict[str, tuple[Ticket, list[Blocks]]] = field(default_factory=dict)
    declines: list[Ticket] = field(default_factory=list)
