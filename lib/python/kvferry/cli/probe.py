"""Tries each way to a peer, and is that peer. Both go through rooms, as an engine would."""

from __future__ import annotations

import contextlib
import os
import random
import select
import time
from collections.abc import Callable
from typing import Any

import kvferry

MODEL = "kvferry doctor"
PAGES = 256
PAGE_BYTES = 64 << 10
ROOMS = 64  # always on offer; a caller takes a random one, so that several can call at once
SECONDS = 0.5  # to measure each way for
OFFER_SECONDS = 1e7  # so that no offer runs out under a caller
NO_LISTENER = "the link works; for a rate, run `kvferry doctor --listen` there"

ALL = kvferry.Span(range(PAGES), range(PAGES))


def _contents() -> bytes:
    return random.Random(MODEL).randbytes(PAGES * PAGE_BYTES)


def _layout(memory: bytearray) -> kvferry.Layout:
    layout = kvferry.Layout(MODEL, group=os.urandom(8).hex())
    layout.add(0, "probe", memoryview(memory).cast("B", (PAGES, 1, 1, PAGE_BYTES)), format="bytes")
    return layout


def serve(listen: str, settings: dict[str, Any], announce: Callable[[str], None]) -> None:
    """Keeps every room on offer, until interrupted."""
    layout = _layout(bytearray(_contents()))
    with kvferry.Engine(layout, listen, timeout=OFFER_SECONDS, **settings) as engine:
        offers = [engine.send(room, ALL) for room in range(ROOMS)]
        announce(engine.address)
        while True:
            select.select([engine], [], [])
            with contextlib.suppress(BlockingIOError):
                os.read(engine.fileno(), 8)
            for room, state in enumerate(engine.poll(offers)):
                if state in (kvferry.State.DONE, kvferry.State.FAILED):
                    offers[room].close()
                    offers[room] = engine.send(room, ALL)


def _take(group: kvferry.Group, room: int, timeout: float) -> float:
    """The seconds that one transfer takes."""
    start = time.perf_counter()
    with group.recv(room % ROOMS, ALL, timeout=timeout) as receiving:
        receiving.wait()
        return time.perf_counter() - start


def _rate(group: kvferry.Group, memory: bytearray, timeout: float) -> float:
    """Bytes a second. The first transfer sets things up, so it is only checked."""
    first = random.randrange(ROOMS)
    seconds: list[float] = []
    for room in range(first, first + ROOMS):
        # Another caller may have got to the room first.
        with contextlib.suppress(kvferry.MismatchError):
            seconds.append(_take(group, room, timeout))
        if sum(seconds[1:]) >= SECONDS:
            break
    if len(seconds) < 2:
        raise kvferry.BusyError("other callers keep the listener busy")
    if memory != _contents():
        raise kvferry.ChecksumError("the bytes that arrived are not those that were sent")
    return len(memory) * len(seconds[1:]) / sum(seconds[1:])


def try_way(peer: str, timeout: float, settings: dict[str, Any]) -> dict[str, Any]:
    """Whether the transport and devices in `settings` work, and how fast or else why not."""
    memory = bytearray(PAGES * PAGE_BYTES)
    try:
        with kvferry.Engine(**settings) as engine:
            # With no layout, so that a serving engine is troubled no more than it must be.
            group = engine.connect(peer, timeout=timeout)
            engine.register(_layout(memory))
            try:
                group.wait(timeout)
            except (kvferry.LayoutError, TimeoutError):
                return {"works": True, "bytes_per_second": None, "reason": NO_LISTENER}
            rate = _rate(group, memory, max(timeout, 30))
    except kvferry.InvalidError:
        raise
    except (kvferry.Error, TimeoutError) as error:
        return {"works": False, "bytes_per_second": None, "reason": str(error)}
    return {"works": True, "bytes_per_second": round(rate), "reason": None}
