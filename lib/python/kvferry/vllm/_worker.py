"""Carries out a scheduler's orders on one rank. Nothing here imports vLLM."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._engine import Engine
from .._errors import DeclinedError, Error
from .._serving import Groups
from .._spans import Span
from .._transfers import Sending, State, Transfer
from ._orders import Blocks, Orders, Ticket

logger = logging.getLogger("vllm.kvferry")  # vLLM prints its own loggers alone


@dataclass
class Pool:
    """This rank's part of one KV cache group."""

    name: str
    rows_per_block: int
    pages_per_block: int = 1  # attention kernels may split the scheduler's blocks
    # Arrays, with pages as their first axis, whose unwritten rows must not hold stale bytes.
    zeroed: list[Any] = field(default_factory=list)

    def pages(self, blocks: Iterable[int]) -> list[int]:
        split = self.pages_per_block
        return [block * split + page for block in blocks for page in range(split)]


@dataclass
class Results:
    """The requests whose blocks vLLM may now have back."""

    sent: set[str] = field(default_factory=set)
    received: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)  # among the received


class Worker:
    def __init__(self, engine: Engine, pools: Mapping[int, Pool], timeout: float) -> None:
        self.engine = engine
        self.counts: Counter[str] = Counter()
        self._pools = pools
        self._timeout = timeout
        self._groups = Groups(engine, idle_seconds=timeout)
        self._opened: dict[str, Sending] = {}
        self._offers: dict[str, Transfer] = {}
        self._loads: dict[str, Transfer] = {}
        self._results = Results()

    def start(self, orders: Orders) -> None:
        """An error fails its own request alone: vLLM would stop on an exception."""
        for sending in self._opened.values():
            sending.extend(self._timeout)
        for request, ticket in orders.opens.items():
            self._open(request, ticket)
        for request, blocks in orders.offers.items():
            self._offer(request, blocks)
        for request, (ticket, blocks) in orders.loads.items():
            self._load(request, ticket, blocks)
        for ticket in orders.declines:
            try:
                self._groups.get(ticket.addresses).decline(ticket.room, ticket.tag)
            except Error as error:
                logger.warning("kvferry could not decline room %d: %s", ticket.room, error)

    def finish(self, ended: Iterable[str]) -> Results:
        """Closes what is over. `ended` names the requests that vLLM finished or aborted."""
        for request in ended:
            if request in self._opened:
                self._opened.pop(request).close()
            if request in self._loads:
                self._loads.pop(request).close()
                self._results.received.add(request)
        for request, error in self._reap(self._offers, "sent"):
            self._offer_ended(request, error)
        for request, error in self._reap(self._loads, "received"):
            self._load_ended(request, error)
        results, self._results = self._results, Results()
        return results

    def _open(self, request: str, ticket: Ticket) -> None:
        try:
            self._opened[request] = self.engine.send(ticket.room, tag=ticket.tag)
        except Error as error:
            logger.warning("kvferry could not open a room for request %r: %s", request, error)

    def _offer(self, request: str, blocks: list[Blocks]) -> None:
        sending = self._opened.pop(request, None)
        if sending is None:
            self._offer_ended(request, Error("its room could not be opened"))
            return
        try:
            # The prompt was computed in an earlier step, so this step's kernels do not matter.
            sending.send(self._spans(blocks), stream=False)
            self._offers[request] = sending
        except Error as error:
            sending.close()
            self._offer_ended(request, error)

    def _load(self, request: str, ticket: Ticket, blocks: list[Blocks]) -> None:
        stream = None if self._zero_tails(blocks) else False  # None waits for the zeroing
        try:
            self._loads[request] = self._groups.get(ticket.addresses).recv(
                ticket.room, self._spans(blocks), tag=ticket.tag, must_exist=True, stream=stream
            )
        except Error as error:
            self._load_ended(request, error)

    def _spans(self, blocks: list[Blocks]) -> list[Span]:
        return [
            Span(pool.pages(each.numbers), each.rows, pool.name, each.first_row)
            for each in blocks
            if (pool := self._pools.get(each.group))
        ]

    def _zero_tails(self, blocks: list[Blocks]) -> bool:
        """vLLM leaves a loaded block unzeroed, and another group's old bytes can read as NaN."""
        zeroed = False
        for each in blocks:
            pool = self._pools.get(each.group)
            if pool and each.rows.stop % pool.rows_per_block:
                pages = pool.pages(each.numbers[-1:])
                for array in pool.zeroed:
                    array[pages[0] : pages[-1] + 1] = 0
                    zeroed = True
        return zeroed

    def _reap(self, transfers: dict[str, Transfer], verb: str) -> list[tuple[str, Error | None]]:
        reaped = []
        for request, state in zip(list(transfers), self.engine.poll(transfers.values())):
            if state in (State.DONE, State.FAILED):
                with transfers.pop(request) as transfer:
                    reaped.append((request, transfer.error))
                    if state == State.DONE:
                        self.counts[f"{verb}_transfers"] += 1
                        self.counts[f"{verb}_bytes"] += transfer.bytes
        return reaped

    def _offer_ended(self, request: str, error: Error | None) -> None:
        self._results.sent.add(request)
        if isinstance(error, DeclinedError):
            self.counts["declined_sends"] += 1
        elif error is not None:
            self.counts["failed_sends"] += 1
            logger.warning("kvferry did not send the KV of request %r: %s", request, error)

    def _load_ended(self, request: str, error: Error | None) -> None:
        self._results.received.add(request)
        if error is not None:
            self._results.failed.add(request)
            self.counts["failed_loads"] += 1
            logger.warning("kvferry did not load the KV of request %r: %s", request, error)
