"""`mooncake.engine`, as kvferry gives it."""

from kvferry.compat.mooncake import TransferEngine, TransferNotify, TransferOpcode

__all__ = ["Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write"]

Read, Write = TransferOpcode.Read, TransferOpcode.Write
