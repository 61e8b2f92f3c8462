"""The layouts that an engine with given settings would register. No memory lies behind them."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _native
from .._native import Owned, check, lib
from .model import ELEMENT_SIZES, Model, Part

# The strides of pages count only if there are several.
PAGES = 2
OPAQUE = "opaque"
OWN_PAGE = "lbknhd"


class MisfitError(Exception):
    """The model cannot be cut up in this way."""


class Side(NamedTuple):
    tp: int
    pp: int
    page_size: int
    order: str
    dtype: str


def full_order(order: str) -> str | None:
    """All six axes, outermost first: layer, K or V, block, token (n), head and dimension.

    As in vLLM, "c" is "kd". What is left out goes in front.
    """
    axes = "hnd" if order == OPAQUE else order.replace("c", "kd")
    axes = "".join(axis for axis in "lkb" if axis not in axes) + axes
    return axes if sorted(axes) == sorted("lkbnhd") else None


def _held_heads(part: Part, side: Side, index: int) -> tuple[int, int]:
    if part.heads % side.tp and side.tp % part.heads:
        raise MisfitError(
            f'part "{part.name}" has {part.heads} heads, which TP {side.tp} can neither split '
            "evenly nor replicate evenly"
        )
    return index * part.heads // side.tp, max(1, part.heads // side.tp)


def _arrange(layers: list[list[dict[str, Any]]], order: str) -> None:
    """Gives the segments of one buffer, listed by layer, their offsets and strides."""
    axes = {
        "b": ("pages", "page_stride"),
        "n": ("rows_per_page", "row_stride"),
        "h": ("heads", "head_stride"),
        "d": ("elements", "element_stride"),
    }
    # A lump is the segments that the axes so far have joined, by (layer, part), with its size.
    lumps = {
        (layer, part): (segment["element_size"], [segment])
        for layer, segments in enumerate(layers)
        for part, segment in enumerate(segments)
    }
    for axis in reversed(order):
        joined: dict[tuple[int, int], tuple[int, list[dict[str, Any]]]] = {}
        for (layer, part), (size, segments) in lumps.items():
            key = (0 if axis == "l" else layer, 0 if axis == "k" else part)
            before, members = joined.get(key, (0, []))
            count = max(segment[axes[axis][0]] for segment in segments) if axis in axes else 1
            for segment in segments:
                segment["offset"] += before
                if axis in axes:
                    segment[axes[axis][1]] = size
            joined[key] = (before + size * count, members + segments)
        lumps = joined


def _segment(layer: int, part: Part, side: Side, index: int) -> dict[str, Any]:
    first_head, heads = _held_heads(part, side, index)
    dtype = part.dtype or side.dtype
    return {
        "flags": _native.SEGMENT_OPAQUE * (side.order == OPAQUE and not part.buffer),
        "layer": layer,
        "part": part.name.encode(),
        "pool": part.pool.encode(),
        "format": dtype.encode(),
        "offset": 0,
        "pages": PAGES,
        "rows_per_page": 1 if part.pool == "state" else side.page_size,
        "first_head": first_head,
        "heads": heads,
        "total_heads": part.heads,
        "elements": part.elements,
        "element_size": ELEMENT_SIZES[dtype],
    }


def _layout(model: Model, side: Side, rank: int, layers: range) -> Owned:
    buffers: dict[tuple[str, str | None], dict[int, list[dict[str, Any]]]] = {}
    for layer in layers:
        for part in model.layers[layer]:
            segments = buffers.setdefault((part.pool, part.buffer), {}).setdefault(layer, [])
            segments.append(_segment(layer, part, side, rank % side.tp))
    layout = Owned(lib.kvf_layout_destroy)
    check(lib.kvf_layout_create(_native.LayoutConfig(rank=rank, ranks=side.tp * side.pp), layout))
    for region, ((_, own_page), by_layer) in enumerate(buffers.items(), 1):
        _arrange(list(by_layer.values()), OWN_PAGE if own_page else str(full_order(side.order)))
        for segments in by_layer.values():
            for segment in segments:
                check(lib.kvf_layout_add(layout, _native.Segment(region=region, **segment)))
    return layout


def layouts(model: Model, side: Side) -> list[Owned]:
    """One for each rank, stage by stage. The first stages take the layers that are left over."""
    each, extra = divmod(len(model.layers), side.pp)
    if not each:
        raise MisfitError(f"PP {side.pp} has more stages than the {len(model.layers)} layers")
    edges = [stage * each + min(stage, extra) for stage in range(side.pp + 1)]
    return [
        _layout(model, side, rank, range(edges[rank // side.tp], edges[rank // side.tp + 1]))
        for rank in range(side.tp * side.pp)
    ]
