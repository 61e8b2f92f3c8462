"""The connector for vLLM, which loads it by `kv_connector_module_path`. See docs/vllm.md."""

from __future__ import annotations

from typing import Any


def __getattr__(name: str) -> Any:
    if name == "KVFerryConnector":
        from ._connector import KVFerryConnector

        return KVFerryConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
