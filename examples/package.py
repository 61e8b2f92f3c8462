"""The Python package: two prefill ranks stream a prompt to one decode rank, chunk by chunk.

All three live in this process to keep it short. Nothing changes when they do not.
"""

import numpy as np

import kvferry
from kvferry import Span

LAYERS, HEADS, HEAD_SIZE, TOKENS, ROOM = 4, 8, 64, 100, 42


def open_engine(cache: np.ndarray, rank: int, ranks: int) -> kvferry.Engine:
    """`cache` has the axes (layer, K or V, page, row, head, element), with any strides."""
    layout = kvferry.Layout("example", rank, ranks)
    for layer, (keys, values) in enumerate(cache):
        layout.add(layer, "k", keys, first_head=rank * HEADS // ranks, total_heads=HEADS)
        layout.add(layer, "v", values, first_head=rank * HEADS // ranks, total_heads=HEADS)
    return kvferry.Engine(layout)


# Prefill: TP 2, NHD, pages of 16 tokens. Decode: TP 1, HND, pages of 32.
halves = np.random.default_rng().random((2, LAYERS, 2, 12, 16, HEADS // 2, HEAD_SIZE), np.float32)
whole = np.zeros((LAYERS, 2, 6, HEADS, 32, HEAD_SIZE), np.float32).swapaxes(3, 4)
prefills = [open_engine(half, rank, 2) for rank, half in enumerate(halves)]
decode = open_engine(whole, 0, 1)

group = decode.connect([engine.address for engine in prefills])
print(group.explain())

prefill_pages, decode_pages = [9, 2, 7, 0, 11, 4, 5], [3, 0, 5, 1]
receiving = group.recv(ROOM, Span(decode_pages, range(TOKENS)), tag="request-1")
sendings = [engine.send(ROOM, tag="request-1") for engine in prefills]
for chunk in (range(60), range(60, TOKENS)):
    for sending in sendings:
        sending.send(Span(prefill_pages, chunk), last=chunk.stop == TOKENS)

for transfer in (receiving, *sendings):
    transfer.wait()
print(f"{receiving.bytes:,} bytes arrived over {receiving.transport}")

sent = np.concatenate(halves[:, :, :, prefill_pages], axis=4).reshape(
    LAYERS, 2, -1, HEADS, HEAD_SIZE
)
received = whole[:, :, decode_pages].reshape(LAYERS, 2, -1, HEADS, HEAD_SIZE)
if not np.array_equal(sent[:, :, :TOKENS], received[:, :, :TOKENS]):
    raise SystemExit("The bytes are wrong.")
print("The bytes are right.")

for engine in (decode, *prefills):
    engine.close()
