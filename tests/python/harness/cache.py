"""A KV cache with a shadow copy, on which NumPy's indexing does what the library should."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

import kvferry

GUARD = 4096


@dataclass(frozen=True)
class Block:
    """One allocation. `order` arranges Layer, Part, page (B), row (N), Head and element (D)."""

    pool: str = "kv"
    layers: range = range(2)
    parts: tuple = ("k", "v")
    total_heads: int = 4
    first_head: int = 0
    heads: int = 0  # 0 means all
    elements: int = 256
    dtype: str = "uint16"
    format: str = "bfloat16"
    pages: int = 16
    rows_per_page: int = 4
    order: str = "LPBNHD"
    padded: str = ""  # axes with a spare entry, which belongs to no segment
    mappable: bool = False
    optional: bool = False
    opaque: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def shard(self, rank, ranks):
        """What a rank holds under tensor parallelism. Past one head each, ranks are replicas."""
        first = rank * self.total_heads // ranks
        return self.but(first_head=first, heads=max(self.total_heads // ranks, 1))


def pattern(seed, block, layer, part, rows):
    """The (row, head, element) cells that request `seed` has, whoever holds them."""
    name = zlib.crc32(repr((seed, block.pool, layer, part)).encode())
    heads = block.first_head + np.arange(block.heads or block.total_heads, dtype=np.uint32)
    cells = rows.astype(np.uint32)[:, None] * np.uint32(0x9E3779B1) + heads * np.uint32(0x85EBCA77)
    cells = (cells ^ np.uint32(name)) * np.uint32(0xC2B2AE3D)
    cells ^= cells >> np.uint32(15)
    elements = np.arange(1, 2 * block.elements, 2, dtype=np.uint32) * np.uint32(0x27D4EB2F)
    values = cells[:, :, None] * elements
    values >>= np.uint32(32 - 8 * np.dtype(block.dtype).itemsize)
    return values.astype(block.dtype)


def _arrange(block, memory):
    """The (layer, part, page, row, head, element) view of a block, and the memory around it."""
    counts = (len(block.layers), len(block.parts), block.pages, block.rows_per_page)
    counts += (block.heads or block.total_heads, block.elements)
    shape = [counts["LPBNHD".index(axis)] + (axis in block.padded) for axis in block.order]
    whole = memory(int(np.prod(shape)) * np.dtype(block.dtype).itemsize + 2 * GUARD)
    whole[:] = 0xA5
    cells = whole[GUARD:-GUARD].view(block.dtype).reshape(shape)
    cells = cells.transpose([block.order.index(axis) for axis in "LPBNHD"])
    return cells[tuple(slice(count) for count in counts)], whole


def _ordinary(size):
    return np.empty(size, np.uint8)


def _mappable(size):
    return np.frombuffer(kvferry.alloc(size), np.uint8)


class Cache:
    def __init__(self, *blocks, model="model", rank=0, ranks=1, group=None):
        self.blocks = blocks
        self._identity = (model, rank, ranks, group)
        self._real = [_arrange(b, _mappable if b.mappable else _ordinary) for b in blocks]
        self._shadow = [_arrange(block, _ordinary) for block in blocks]

    def layout(self):
        layout = kvferry.Layout(*self._identity)
        for block, (cells, _) in zip(self.blocks, self._real):
            for index, layer in enumerate(block.layers):
                for part, view in zip(block.parts, cells[index]):
                    heads = (block.first_head, block.total_heads)
                    flags = (block.optional, block.opaque)
                    layout.add(layer, part, view, *heads, block.pool, block.format, *flags)
        return layout

    def fill(self, seed, pages, rows, pool="kv", first_row=0, layers=None):
        """Writes a request's rows, as a model would, and gives their span."""
        span = kvferry.Span(pages, rows, pool, first_row, layers)
        self._write(seed, span, self._real, self._shadow)
        return span

    def expect(self, seed, pages, rows, pool="kv", first_row=0, layers=None):
        """Notes that a request's rows should arrive, and gives their span."""
        span = kvferry.Span(pages, rows, pool, first_row, layers)
        self._write(seed, span, self._shadow)
        return span

    def cells(self):
        """The first block itself, for a test that does without the shadow."""
        return self._real[0][0]

    def wrong_bytes(self):
        """How many bytes, guards and untouched pages included, are not as expected."""
        pairs = zip(self._real, self._shadow)
        return sum(np.count_nonzero(real != shadow) for (_, real), (_, shadow) in pairs)

    def _write(self, seed, span, *copies):
        rows = np.arange(span.rows.start, span.rows.stop)
        for which, block in enumerate(self.blocks):
            if block.pool != span.pool or not len(rows):
                continue
            page, row = np.divmod(rows - span.first_row, block.rows_per_page)
            page = np.array(span.pages)[page]
            for index, layer in enumerate(block.layers):
                if span.layers is not None and layer not in span.layers:
                    continue
                for place, part in enumerate(block.parts):
                    values = pattern(seed, block, layer, part, rows)
                    for copy in copies:
                        copy[which][0][index, place][page, row] = values
