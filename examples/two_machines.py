"""Moves a Llama-3-8B-shaped cache from one machine to another, and checks it.

    both:     export KVFERRY_KEY=...        # the same secret, as from `openssl rand -hex 32`
    prefill:  python two_machines.py --listen 0.0.0.0:7700
    decode:   python two_machines.py --connect PREFILL_HOST:7700

The engines take RDMA if both machines have it, and TCP if not. Their log says which, and why.
"""

from __future__ import annotations

import argparse
import logging
import sys

import numpy as np

import kvferry

LAYERS, HEADS, HEAD_SIZE, PAGE_SIZE, ROOM = 32, 8, 128, 16, 1


def contents(index: int) -> np.ndarray:
    """What the prompt's page `index` holds. Both sides can work it out."""
    shape = (LAYERS, 2, PAGE_SIZE, HEADS, HEAD_SIZE)
    return np.random.default_rng(index).integers(0, 1 << 16, shape, np.uint16)


def run(arguments: argparse.Namespace) -> None:
    cache = np.zeros((LAYERS, 2, arguments.pages, PAGE_SIZE, HEADS, HEAD_SIZE), np.uint16)
    layout = kvferry.Layout("llama-3-8b")
    for layer, (keys, values) in enumerate(cache):
        layout.add(layer, "k", keys, format="bfloat16")
        layout.add(layer, "v", values, format="bfloat16")
    pages = np.random.default_rng().permutation(arguments.pages)
    span = kvferry.Span(pages, range(arguments.pages * PAGE_SIZE))

    if arguments.listen:
        for index, page in enumerate(pages):
            cache[:, :, page] = contents(index)
        with kvferry.Engine(layout, arguments.listen, arguments.transport) as engine:
            print(f"Listening on {engine.address}", flush=True)
            engine.send(ROOM, span).wait()
        return

    with kvferry.Engine(layout, transport=arguments.transport) as engine:
        receiving = engine.connect([arguments.connect], timeout=60).recv(ROOM, span)
        receiving.wait()
        rate = receiving.bytes / receiving.moving_seconds / 1e9
        print(f"{receiving.bytes:,} bytes arrived over {receiving.transport}, at {rate:.2f} GB/s")
    if not all(np.array_equal(cache[:, :, page], contents(i)) for i, page in enumerate(pages)):
        sys.exit("The bytes are wrong.")
    print("The bytes are right.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    side = parser.add_mutually_exclusive_group(required=True)
    side.add_argument("--listen", metavar="HOST:PORT", help="be the prefill side")
    side.add_argument("--connect", metavar="HOST:PORT", help="be the decode side")
    parser.add_argument("--transport", default="auto", choices=["auto", "shm", "tcp", "rdma"])
    parser.add_argument("--pages", type=int, default=128, help="of 16 tokens and 2 MiB each")
    logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s")
    try:
        run(parser.parse_args())
    except (kvferry.Error, TimeoutError) as error:
        sys.exit(f"kvferry: {error}")


if __name__ == "__main__":
    main()
