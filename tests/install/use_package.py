"""A transfer through the installed package, with nothing else installed."""

import os

import kvferry


def rank(data):
    layout = kvferry.Layout("test", rank=0, ranks=1)
    view = memoryview(data).cast("B", (2, 4, 2, 64))
    layout.add(0, "k", view, first_head=0, total_heads=2, format="uint8")
    return kvferry.Engine(layout)


sent, received = bytearray(os.urandom(1024)), bytearray(1024)
with rank(sent) as prefill, rank(received) as decode:
    sending = prefill.send(1, kvferry.Span([0, 1], range(8)))
    decode.connect([prefill.address]).recv(1, kvferry.Span([1, 0], range(8))).wait(60)
assert received == sent[512:] + sent[:512]
print(kvferry.__file__)
