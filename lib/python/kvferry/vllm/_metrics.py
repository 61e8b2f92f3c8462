"""The connector's counters, for vLLM's log and its /metrics page."""

from __future__ import annotations

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_COUNTERS = {
    "sent_transfers": "Transfers that a rank sent to their end.",
    "sent_bytes": "Bytes of those transfers.",
    "received_transfers": "Transfers that a rank received to their end.",
    "received_bytes": "Bytes of those transfers.",
    "declined_sends": "Offers of which decode wanted nothing.",
    "failed_sends": "Offers that ended in an error.",
    "failed_loads": "Loads that ended in an error.",
}


class Stats(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Stats) -> Stats:
        return Stats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {}
        for name, meaning in _COUNTERS.items():
            counter = self._counter_cls(
                name=f"vllm:kvferry_{name}", documentation=meaning, labelnames=self._labelnames
            )
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[engine, name] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[engine_idx, name].inc(count)
