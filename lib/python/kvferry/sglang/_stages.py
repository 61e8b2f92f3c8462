"""With PP, SGLang polls a sender on the first stage alone, so the others report to that one."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.pp_consensus_store import PPConsensusStore

from .._engine import Engine
from .._transfers import State


class Stages:
    def __init__(self, engine: Engine, parallel: Any) -> None:
        self._store = PPConsensusStore(parallel.pp_size, parallel.pp_rank, parallel.pp_group)
        self._lock = threading.Lock()
        self._polls: dict[int, Callable[[], int]] = {}
        self._reported: dict[int, int] = {}
        threading.Thread(target=self._watch, args=(engine,), daemon=True, name="kvferry-pp").start()

    def add(self, room: int, poll: Callable[[], int]) -> None:
        with self._lock:
            self._polls[room] = poll
        self.report(room)

    def remove(self, room: int) -> None:
        with self._lock:
            self._polls.pop(room, None)
            self._reported.pop(room, None)
            self._store.pop(room)

    def report(self, room: int) -> None:
        with self._lock:
            if room in self._polls and (state := self._polls[room]()) != self._reported.get(room):
                self._store[room] = self._reported[room] = state

    def lowest(self, room: int) -> int:
        """The state of the whole pipeline. Each stage closes its own transfer before it frees."""
        self.report(room)
        states = self._store.collect(room)
        return int(min(State.CONNECTING if state is None else state for state in states))

    def _watch(self, engine: Engine) -> None:
        changes = select.poll()
        descriptor = engine.fileno()
        changes.register(descriptor, select.POLLIN)
        while changes.poll()[0][1] == select.POLLIN:  # until the engine closes
            with contextlib.suppress(BlockingIOError):
                os.read(descriptor, 8)
            for room in list(self._polls):
                self.report(room)
