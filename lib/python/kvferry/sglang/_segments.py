"""Describes the buffers in SGLang's KVArgs as segments. Nothing here imports SGLang."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._errors import LayoutError
from .._layout import Layout
from .._serving import Shard
from .._spans import Span
from .._views import View

_WHOLE = Shard(0, 1)


@dataclass
class Rank:
    """What KVArgs does not say about a rank."""

    tp: tuple[int, int]  # rank and size, for attention
    state_tp: tuple[int, int]  # for linear attention
    layers: int  # in the whole model, without a draft's
    heads: int | None  # KV heads in the whole model, if known
    window_heads: int | None
    format: str
    mla: bool = False
    packed: bool = False  # a kernel shuffles the bytes of a page
    last_stage: bool = True
    first_layer: int = 0
    first_window_layer: int = 0


class _Buffer(NamedTuple):
    address: int
    size: int
    page_size: int  # in bytes

    def view(self, rows: int, heads: int, offset: int = 0, width: int | None = None) -> View:
        """Each page as `rows` rows, with `heads` heads in the `width` bytes from `offset` on."""
        row = self.page_size // rows
        head = (row if width is None else width) // heads
        shape = (self.size // self.page_size, rows, heads, head)
        return View(self.address + offset, shape, (self.page_size, row, head, 1), 1)


class Segments:
    """Adds a rank's buffers to a layout, and then turns SGLang's indices into spans."""

    def __init__(self, layout: Layout, args: Any, rank: Rank) -> None:
        self._layout = layout
        self._args = args
        self._rank = rank
        self._rows: dict[str, int] = {}  # in a page of each pool that this rank holds
        self._add_kv()
        kinds = [kind.value for kind in args.state_types]
        self.state_pools = [
            f"{kind}{kinds[:index].count(kind) or ''}" for index, kind in enumerate(kinds)
        ]
        for index, kind in enumerate(kinds):
            self._add_state(index, kind)
        if rank.last_stage:  # the one that samples
            buffers = _buffers(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens)
            for index, buffer in enumerate(buffers):
                self._add("aux", 0, f"aux{index}", buffer.view(1, 1), _WHOLE, "bytes")

    def kv(self, pages: Any, first_token: int) -> list[Span]:
        """Whole pages, because SGLang does not tell a receiver how many tokens they hold."""
        return self._span("kv", pages, first_token)

    def rest(self, aux: int | None, states: Sequence[Any] | None, prefix: int) -> list[Span]:
        """The spans that go with the last chunk.

        The aux row has the number `prefix`, so that prefill learns decode's cached prefix from
        the claim, even one that has no KV rows.
        """
        spans = [] if aux is None else self._span("aux", [aux], prefix)
        for pool, pages in zip(self.state_pools, states or ()):
            spans += self._span(pool, _flat(pages), 0)
        return spans

    def _span(self, pool: str, pages: Any, first_row: int) -> list[Span]:
        if pool not in self._rows or len(pages) == 0:
            return []
        rows = range(first_row, first_row + len(pages) * self._rows[pool])
        return [Span(pages, rows, pool, first_row)]

    def _add(self, pool: str, layer: int, part: str, view: View, shard: Shard, format: str) -> None:
        self._rows[pool] = view.shape[1]
        heads = shard.heads(view.shape[2])
        draft = layer >= self._rank.layers
        self._layout.add(layer, part, view, pool=pool, format=format, optional=draft, **heads)

    def _add_kv(self) -> None:
        args, rank = self._args, self._rank
        buffers = _buffers(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
        own = len(buffers) - args.num_draft_entries
        draft_heads = args.draft_kv_head_num
        draft_mla = rank.mla and not draft_heads
        layers = args.kv_layer_ids or [
            *_count_layers(rank.first_layer, own, rank.mla),
            *_count_layers(rank.layers, args.num_draft_entries, draft_mla),
        ]
        for index, (layer, part) in enumerate(_name_parts("kv", layers)):
            if index < own:
                self._add_tokens("kv", layer, part, buffers[index], rank.heads, rank.mla)
            else:
                total = draft_heads * rank.tp[1] if draft_heads else None
                self._add_tokens("kv", layer, part, buffers[index], total, draft_mla)

    def _add_tokens(
        self, pool: str, layer: int, part: str, buffer: _Buffer, heads: int | None, mla: bool
    ) -> None:
        """A buffer with the axes (token, head, element)."""
        if not buffer.size:
            return
        rank, rows = self._rank, self._args.page_size
        shard = _WHOLE if mla else Shard.of(*rank.tp, heads)
        # With a head that is not known, or not whole, only an equal TP fits.
        local = 1 if mla or rank.packed or heads is None else max(1, heads // rank.tp[1])
        if buffer.page_size % (rows * local):
            raise LayoutError(
                f'layer {layer} part "{part}" has pages of {buffer.page_size} bytes; '
                f"expected {rows} rows of {local} heads"
            )
        # Ranges are rounded up to pages, so the two sides must round alike.
        format = f"{rank.format}{' packed' * rank.packed}, page size {rows}"
        self._add(pool, layer, part, buffer.view(rows, local), shard, format)

    def _add_state(self, index: int, kind: str) -> None:
        args, rank, pool = self._args, self._rank, self.state_pools[index]
        buffers = _buffers(
            args.state_data_ptrs[index], args.state_data_lens[index], args.state_item_lens[index]
        )
        if kind not in ("mamba", "swa", "dsa", "block_scale", "block_scale_swa"):
            raise LayoutError(
                f'the model has the state component "{kind}"; '
                "kvferry moves mamba, swa, dsa and block scales"
            )
        first = rank.first_window_layer if kind.endswith("swa") else rank.first_layer
        single = rank.mla or kind in ("mamba", "dsa")
        layers = args.state_layer_ids[index] or _count_layers(first, len(buffers), single)
        for at, (layer, part) in enumerate(_name_parts(pool, layers)):
            buffer = buffers[at]
            if kind == "swa":
                self._add_tokens(pool, layer, part, buffer, rank.window_heads, rank.mla)
            elif kind == "mamba":
                for suffix, view, shard in self._slices(buffer, index, at):
                    self._add(pool, layer, part + suffix, view, shard, "bytes")
            elif buffer.size:
                shard = _WHOLE if single else Shard.of(*rank.tp)
                self._add(pool, layer, part, buffer.view(1, 1), shard, rank.format)

    def _slices(self, buffer: _Buffer, index: int, at: int) -> Iterator[tuple[str, View, Shard]]:
        """A state slot has the axes (outer, channel, rest), and ranks split the channels."""
        args, shard = self._args, Shard.of(*self._rank.state_tp)
        if not args.state_dim_per_tensor[index]:
            yield "", buffer.view(1, 1), shard
            return
        channels = args.state_dim_per_tensor[index][at]
        if channels == 0:
            yield "", buffer.view(1, 1), _WHOLE
            return
        outer = args.state_slice_outer_counts[index][at]
        channel_size = buffer.page_size // (outer * channels)
        totals = args.state_conv_shard_groups[index][at]
        # In a convolution, each projection is cut across the ranks by itself.
        if not totals or sum(totals) != channels * shard.total:
            totals = [channels * shard.total]
        offset = 0
        for row in range(outer):
            for projection, total in enumerate(totals):
                count = total // shard.total
                view = buffer.view(1, count, offset, count * channel_size)
                yield f".{row}.{projection}", view, shard
                offset += count * channel_size


def _buffers(*columns: Sequence[int]) -> list[_Buffer]:
    return [_Buffer(*fields) for fields in zip(*columns)]


def _count_layers(first: int, buffers: int, single: bool) -> list[int]:
    """The layer of each buffer, in a list of every K and then every V, unless it is `single`."""
    if single:
        return list(range(first, first + buffers))
    return 2 * list(range(first, first + buffers // 2))


def _name_parts(prefix: str, layers: Sequence[int]) -> Iterator[tuple[int, str]]:
    seen: Counter[int] = Counter()
    for layer in layers:
        yield layer, f"{prefix}.{seen[layer]}"
        seen[layer] += 1


def _flat(pages: Any) -> list[int]:
    """SGLang gives None, an array, or a list of numbers and arrays."""
    if pages is None:
        return []
    if hasattr(pages, "reshape"):
        return list(pages.reshape(-1).tolist())
    if isinstance(pages, int):
        return [pages]
    return [page for item in pages for page in _flat(item)]
