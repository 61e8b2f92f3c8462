"""A request's sender and receiver. SGLang's KVPoll values are kvferry's states."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver, BaseKVSender, KVTransferMetric
from sglang.srt.disaggregation.common.conn import KVTransferError

from .._errors import AbortedError, Error, MismatchError
from .._transfers import Receiving, Sending, State, Transfer
from ._manager import Manager


class _Room:
    """Never raises but in failure_exception(): SGLang's scheduler would stop."""

    def __init__(self, mgr: Manager, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr = mgr
        self.bootstrap_addr = bootstrap_addr
        self.bootstrap_room = bootstrap_room
        # SGLang shows a backend nothing else of a request that both sides would agree on.
        self._tag = f"sglang {bootstrap_room}"
        self._transfer: Transfer | None = None
        self._complete = False  # all spans are in
        self._final: State | None = None
        self._error: Error | None = None

    def poll(self) -> int:
        if self._final is not None:
            return int(self._final)
        if self._transfer is None:
            return int(State.CONNECTING)
        state = self._transfer.poll()
        # A rank of which nothing is wanted ends early, and SGLang does not expect that.
        return int(state if self._complete else min(state, State.WAITING))

    def fail(self, error: Error) -> None:
        """Returns once the pages are free."""
        if self._final is None:
            self._error = (self._transfer and self._transfer.error) or error
            self._close(State.FAILED)

    def abort(self) -> None:
        if self.poll() != State.DONE:
            self.fail(AbortedError("Aborted by AbortReq."))

    def clear(self) -> None:
        if self._final is None:
            self._error = self._transfer.error if self._transfer else None
            self._close(State.DONE if self.poll() == State.DONE else State.FAILED)

    def failure_exception(self) -> None:
        self.clear()
        self._final = State.FAILED
        reason = str(self._error or "the transfer failed on another rank")
        raise KVTransferError(self.bootstrap_room, reason, self._error is None)

    def _close(self, final: State) -> None:
        if self._transfer is not None:
            self._transfer.close()
        self._final = final


class Sender(_Room, BaseKVSender):
    _transfer: Sending | None

    def __init__(
        self,
        mgr: Manager,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        super().__init__(mgr, bootstrap_addr, bootstrap_room)
        self._next_send_wait_event: Any = None  # SGLang sets it
        self._aux_index: int | None = None
        self._prefix = self._pages = self._sent = 0
        self._metric = KVTransferMetric()
        try:
            self._transfer = mgr.engine.send(
                bootstrap_room, tag=self._tag, timeout=mgr.bootstrap_timeout
            )
            if not req_has_disagg_prefill_dp_rank:
                mgr.announce(bootstrap_room)
        except Error as error:
            self.fail(error)
        if mgr.stages:
            mgr.stages.add(bootstrap_room, self.poll)

    def pop_decode_prefix_len(self) -> int:
        self._prefix = self._wanted().get("aux", range(0)).start
        return self._prefix

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._pages, self._aux_index = num_kv_indices, aux_index
        if self._transfer is not None and self._final is None:
            self._transfer.extend(self.kv_mgr.waiting_timeout)

    def send(
        self,
        kv_indices: Any,
        state_indices: Sequence[Any] | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        if self._transfer is None or self._final is not None or self._complete:
            return
        segments, page_size = self.kv_mgr.segments, self.kv_mgr.kv_args.page_size
        event, self._next_send_wait_event = self._next_send_wait_event, None
        try:
            spans = segments.kv(kv_indices, self._prefix + self._sent * page_size)
            self._sent += len(kv_indices)
            last = self._sent >= self._pages
            if last:
                rest = segments.rest(self._aux_index, state_indices, self._prefix)
                self._check_lengths({span.pool: span.rows for span in rest})
                spans += rest
            cuda_event = event if hasattr(event, "cuda_event") else None
            self._transfer.extend(self.kv_mgr.waiting_timeout)
            self._transfer.send(spans, last, event=cuda_event)
            self._complete = last
        except Error as error:
            self.fail(error)
        self._report()

    def mark_prefill_complete(self) -> None:
        """Only an allocation policy that the manager refuses has a use for this."""

    def poll_pp_consensus(self) -> int:
        stages = self.kv_mgr.stages
        return stages.lowest(self.bootstrap_room) if stages else self.poll()

    poll_pp_release = poll_pp_consensus

    def get_transfer_metric(self) -> Any:
        """SGLang may ask before clear() or after it."""
        if self._transfer is not None and self._final is None:
            self._metric.transfer_total_bytes = self._transfer.bytes
            self._metric.transfer_latency_s = self._transfer.moving_seconds or None
        return self._metric

    def failed_by_requested_abort(self) -> bool:
        error = self._error if self._final is not None else self._transfer and self._transfer.error
        return isinstance(error, AbortedError)

    def fail(self, error: Error) -> None:
        super().fail(error)
        self._report()

    def clear(self) -> None:
        self.get_transfer_metric()
        super().clear()
        if self.kv_mgr.stages:
            self.kv_mgr.stages.remove(self.bootstrap_room)

    def _report(self) -> None:
        if self.kv_mgr.stages:
            self.kv_mgr.stages.report(self.bootstrap_room)

    def _wanted(self) -> dict[str, range]:
        if self._transfer is None or self.poll() == State.FAILED:
            return {}
        return self._transfer.wanted or {}

    def _check_lengths(self, offered: dict[str, range]) -> None:
        """State pages pair up by position, so a shorter list would get the wrong ones."""
        for pool, rows in self._wanted().items():
            if offered.get(pool, rows) != rows:
                raise MismatchError(
                    f'decode wants {len(rows)} rows of "{pool}"; prefill has {len(offered[pool])}'
                )


class Receiver(_Room, BaseKVReceiver):
    _transfer: Receiving | None
    require_staging = False

    def init(self, prefill_dp_rank: int) -> None:
        if self._final is not None:
            return
        manager = self.kv_mgr
        try:
            self._transfer = manager.group(self.bootstrap_addr, prefill_dp_rank).recv(
                self.bootstrap_room, tag=self._tag, timeout=manager.bootstrap_timeout
            )
        except Error as error:
            self.fail(error)

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if self._transfer is None or self._final is not None:
            return
        segments, prefix = self.kv_mgr.segments, decode_prefix_len or 0
        try:
            spans = segments.kv(kv_indices, prefix) + segments.rest(
                aux_index, state_indices, prefix
            )
            self._transfer.extend(self.kv_mgr.waiting_timeout)
            self._transfer.recv(spans)
            self._complete = True
        except Error as error:
            self.fail(error)
