"""Shows which prefill rank sends what to which decode rank, or why the two sides do not fit.

Give each setting once for both sides, or as PREFILL/DECODE:

    kvferry plan llama-3-70b --tp 4/8 --order hnd
    kvferry plan path/to/config.json --tp 2 --pp 2/1 --page-size 1/16
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import Any, TypeVar

from .._layout import account
from .._native import lib
from .config import PRESETS, load
from .model import ELEMENT_SIZES, Model, dtype_named, read_model
from .output import print_table, printable, ranges
from .side import MisfitError, Side, full_order, layouts

T = TypeVar("T")
SIDES = ("prefill", "decode")
TITLES = "prefill, decode, pool, layers, parts[heads], bytes/token, run bytes, RDMA, TCP"


def _pair(read: Callable[[str], T | None], expected: str) -> Callable[[str], tuple[T, T]]:
    def parse(text: str) -> tuple[T, T]:
        first, slash, second = text.lower().partition("/")
        prefill, decode = read(first.strip()), read((second if slash else first).strip())
        if prefill is None or decode is None:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not {expected}, given once or as PREFILL/DECODE"
            )
        return prefill, decode

    return parse


def _counts(most: int) -> Callable[[str], tuple[int, int]]:
    def read(text: str) -> int | None:
        return int(text) if text.isdecimal() and len(text) < 10 and 0 < int(text) <= most else None

    return _pair(read, f"a number from 1 to {most}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help=f"a config.json, its folder, - for standard input, or one of {', '.join(PRESETS)}",
    )
    add = partial(parser.add_argument, metavar="P[/D]")
    add("--tp", type=_counts(128), default="1", help="tensor parallelism (1)")
    add("--pp", type=_counts(128), default="1", help="pipeline parallelism (1)")
    add("--page-size", type=_counts(1 << 20), help="tokens in a page (16; with MLA, 64)")
    add(
        "--order",
        type=_pair(lambda text: full_order(text) and text, "an order such as nhd or blhnc"),
        default="nhd",
        help="axes, outermost first: nhd (default) or hnd; with b (page), l (layer) and k (K or V) "
        "where they interleave, as in bknhd or blhnkd; or opaque",
    )
    add(
        "--dtype",
        type=_pair(dtype_named, f"one of {', '.join(ELEMENT_SIZES)}"),
        help="of the cache, as bf16 or fp8 (the model's)",
    )


def _routes(model: Model, prefill: Side, decode: Side) -> list[dict[str, Any]]:
    senders = layouts(model, prefill)
    pointers = (c_void_p * len(senders))(*[sender.value for sender in senders])
    routes = []
    for receiver in layouts(model, decode):
        explain = partial(lib.kvf_layout_explain, pointers, len(senders), receiver)
        verdict = account(explain, as_dict=True)
        if not verdict["fits"]:
            raise MisfitError(
                verdict["reason"]
                .replace(" here, ", " at decode, ")
                .replace(" on rank ", " on prefill rank ")
            )
        routes += [
            {"prefill": sender["rank"], "decode": verdict["rank"], **pool}
            for sender in verdict["senders"]
            for pool in sender["pools"]
        ]
    return routes


def _sizes(by_pool: list[tuple[str, int]]) -> dict[str, int]:
    """A row is a token, but in the state pool, where each request has one."""
    return {
        "bytes_per_token": sum(size for pool, size in by_pool if pool != "state"),
        "bytes_per_request": sum(size for pool, size in by_pool if pool == "state"),
    }


def make_report(model: Model, prefill: Side, decode: Side) -> dict[str, Any]:
    held = [
        (part.pool, part.heads * part.elements * ELEMENT_SIZES[part.dtype or prefill.dtype])
        for layer in model.layers
        for part in layer
    ]
    report = {
        "model": model.name,
        "layers": len(model.layers),
        **_sizes(held),
        "prefill": prefill._asdict(),
        "decode": decode._asdict(),
        "notes": list(model.notes),
    }
    if any(pool == "window" for pool, _ in held) and model.window:
        report["notes"] = [
            *model.notes,
            f'Pool "window" needs only the last {model.window} tokens.',
        ]
    try:
        routes = _routes(model, prefill, decode)
    except MisfitError as error:
        return {**report, "fits": False, "reason": str(error)}
    moved = _sizes([(route["pool"], route["row_bytes"]) for route in routes])
    return {**report, "fits": True, "moved": moved, "routes": routes}


def _size_words(sizes: dict[str, Any]) -> str:
    words = f"{sizes['bytes_per_token']:,} bytes per token"
    state = sizes["bytes_per_request"]
    return f"{words} and {state:,} per request" if state else words


def _layer_words(layers: list[int]) -> str:
    words = ranges(layers)
    return words if len(words) <= 16 else f"{len(layers)} of {layers[0]}-{layers[-1]}"


def _route_row(route: dict[str, Any]) -> list[str]:
    parts: dict[str, list[str]] = {}
    for part in route["parts"]:
        first, last = part["first_head"], part["first_head"] + part["heads"] - 1
        parts.setdefault(f"{first}-{last}" if last > first else str(first), []).append(part["part"])
    return [
        str(route["prefill"]),
        str(route["decode"]),
        route["pool"],
        _layer_words(sorted({layer for part in route["parts"] for layer in part["layers"]})),
        " ".join(f"{','.join(names)}[{heads}]" for heads, names in parts.items()),
        f"{route['row_bytes']:,}" + ("/request" if route["pool"] == "state" else ""),
        f"{route['run_bytes']:,}",
        route["paths"]["rdma"],
        route["paths"]["tcp"],
    ]


def print_report(report: dict[str, Any]) -> None:
    print(f"{printable(report['model'])}: {report['layers']} layers, {_size_words(report)}")
    for name in SIDES:
        words = "TP {tp}, PP {pp}, page size {page_size}, {order}, {dtype}".format(**report[name])
        print(f"{name + ':':9}{words}")
    print()
    if not report["fits"]:
        print(f"The sides do not fit: {report['reason']}")
        return
    print_table([TITLES.split(", "), *map(_route_row, report["routes"])], right=(0, 1, 5, 6))
    print(f"\nIn all, {_size_words(report['moved'])} move.")
    print("On one host, memory that the receiver can map (CUDA, kvferry.alloc) goes direct.")
    for note in report["notes"]:
        print(note)


def run(args: argparse.Namespace) -> int:
    model = read_model(load(args.model))
    page_sizes = args.page_size or (model.page_size,) * 2
    dtypes = args.dtype or (model.dtype,) * 2
    report = make_report(model, *map(Side, args.tp, args.pp, page_sizes, args.order, dtypes))
    if args.json:
        print(json.dumps(report))
    else:
        print_report(report)
    return 0 if report["fits"] else 1
