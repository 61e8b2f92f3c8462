"""Any layout to any other, against NumPy's indexing."""

import itertools
import os
import random

import pytest
from harness import SLOW, done, scaled
from harness.cache import Block
from harness.cluster import Cluster

import kvferry

SEED = int(os.environ.get("KVFERRY_TEST_SEED", "1"))


def side(make, blocks_of_ranks, **options):
    ranks = len(blocks_of_ranks)
    return [
        make(*blocks, rank=rank, ranks=ranks, **options)
        for rank, blocks in enumerate(blocks_of_ranks)
    ]


def parallel(block, tensor, stages=None):
    """Each rank's block, for a TP size and the layers of each PP stage."""
    return [
        [block.but(layers=layers).shard(rank, tensor)]
        for layers in stages or [block.layers]
        for rank in range(tensor)
    ]


def move_all(senders, receivers, spans, layers=None):
    """Moves one request. `spans` are (pages, rows, pool), and only `layers` should arrive."""
    groups = [receiver.connect(*reversed(senders)) for receiver in receivers]
    transfers = [
        sender.engine.send(1, [sender.fill(1, *span) for span in spans]) for sender in senders
    ]
    for receiver, group in zip(receivers, groups):
        claims = [(pages[::-1], *rest) for pages, *rest in spans]
        for claim in claims:
            receiver.expect(1, *claim, layers=layers)
        transfers.append(group.recv(1, [kvferry.Span(*claim) for claim in claims]))
    done(*transfers)
    assert [rank.wrong_bytes() for rank in receivers] == [0] * len(receivers)


SIZES = [(1, 2), (4, 1)] if SLOW else list(itertools.product([1, 2, 4, 8], repeat=2))


@pytest.mark.parametrize("heads", [2, 8])
def test_every_tp_size_fits_every_other(cluster, heads):
    block = Block(total_heads=heads, elements=16)
    for prefill, decode in SIZES:
        with Cluster(cluster.transport) as ranks:
            senders = side(ranks.sender, parallel(block, prefill))
            receivers = side(ranks.receiver, parallel(block, decode))
            move_all(senders, receivers, [([7, 2, 9], range(11))])


def test_two_ranks_fit_three(paths):
    block = Block(total_heads=6)
    senders = side(paths.sender, parallel(block, 2))
    move_all(senders, side(paths.receiver, parallel(block, 3)), [([7, 2, 9], range(11))])


def test_uneven_stages_fill_a_receiver_but_for_its_draft_layer(cluster):
    block = Block(layers=range(15), elements=16)
    draft = Block(layers=range(15, 16), optional=True)
    senders = side(cluster.sender, parallel(block, scaled(2, 1), [range(7), range(7, 15)]))
    blocks = parallel(block, 1, [range(10), range(10, 15)])
    blocks[1].append(draft)
    move_all(senders, side(cluster.receiver, blocks), [([7, 2, 9], range(11))], range(15))


def test_a_stage_may_hold_none_of_a_pool(cluster):
    state = Block("state", range(2, 4), ("conv.q", "conv.k", "ssm"), rows_per_page=1)
    senders = side(cluster.sender, [[Block()], [state]])
    receivers = side(cluster.receiver, [[state], [Block()]])
    move_all(senders, receivers, [([7, 2], range(8)), ([3], range(1), "state")])


def test_replicas_of_mla_and_its_indexer_share_the_work(cluster):
    latent = Block(parts=("latent",), total_heads=1, elements=576, layers=range(4))
    keys = latent.but(parts=("index",), elements=128, dtype="uint8", format="float8_e4m3fn")
    scales = latent.but(parts=("index.scale",), elements=1, dtype="uint32", format="float32")
    senders = side(cluster.sender, [[latent, keys, scales]] * 2)
    receivers = side(cluster.receiver, [[latent, keys, scales]] * 2)
    sendings = [sender.engine.send(2, sender.fill(2, [0], range(4))) for sender in senders]
    done(*[r.connect(*senders).recv(2, r.expect(2, [0], range(4))) for r in receivers])
    assert [(sending.wait(), sending.bytes) for sending in sendings] == [
        (kvferry.State.DONE, 4 * 4 * (1152 + 128 + 4))
    ] * 2
    move_all(senders, receivers, [([7, 2, 9], range(11))])


def cuts(draw, whole, most):
    """Splits a range into up to `most` pieces."""
    inner = draw.sample(whole[1:], min(draw.randrange(most), len(whole) - 1))
    edges = [whole.start, *sorted(inner), whole.stop]
    return [range(*pair) for pair in zip(edges, edges[1:])]


def random_side(draw, model):
    """Blocks for each rank: uneven heads and stages, replicas, and any order of the axes."""
    heads = cuts(draw, range(model.total_heads), scaled(3, 2)) * draw.choice([1, 1, 1, 2])
    shapes = []
    rows_per_page = draw.choice([1, 2, 3, 4, 16, 17, 64])
    for layers, held in itertools.product(cuts(draw, model.layers, 2), heads):
        order = draw.choice(["LPBNHD", "LPBHND", "LBPNHD", "LBHNPD", "BLPHND", "BHLNPD", None])
        block = model.but(
            layers=layers,
            first_head=held.start,
            heads=len(held),
            rows_per_page=rows_per_page,
            pages=-(-130 // rows_per_page) + 2,
            order=order or "".join(draw.sample("LPBNHD", 6)),
            padded="".join(draw.sample("LPBNHD", draw.choice([0, 0, 1, 2]))),
            mappable=draw.random() < 0.5,
        )
        apart = draw.random() < 0.3
        shapes.append([block.but(parts=(part,)) for part in model.parts] if apart else [block])
    return shapes


def random_pages(draw, rank):
    pages = list(range(rank.blocks[0].pages))
    return pages if draw.random() < 0.3 else draw.sample(pages, len(pages))


def move_at_random(ranks, draw):
    size = draw.choice([1, 2, 4])
    model = Block(
        layers=range(draw.randint(1, 4)),
        parts=("k", "v", "scale")[: draw.randint(1, 3)],
        total_heads=draw.choice([1, 2, 3, 4, 8]),
        elements=draw.choice([1, 3, 16, 64, 129]),
        dtype=f"uint{8 * size}",
    )
    checksum = draw.random() < 0.2
    senders = side(ranks.sender, random_side(draw, model), checksum=checksum)
    receivers = side(ranks.receiver, random_side(draw, model))
    groups = [r.connect(*draw.sample(senders, len(senders))) for r in receivers]
    for room in range(3):
        rows = range(draw.randint(1, 130))

        def send(sender, room=room, rows=rows):
            pages = random_pages(draw, sender)
            chunks = list(itertools.product(cuts(draw, rows, 3), cuts(draw, model.layers, 2)))
            sending = sender.engine.send(room)
            for some, layers in draw.sample(chunks, len(chunks)):
                sending.send(sender.fill(room, pages, some, layers=layers), last=False)
            sending.send()
            return sending

        def receive(receiver, group, room=room, rows=rows):
            wanted = rows[draw.choice([0, draw.randint(0, len(rows))]) :]
            return group.recv(room, receiver.expect(room, random_pages(draw, receiver), wanted))

        steps = [(send, sender) for sender in senders]
        steps += [(receive, *pair) for pair in zip(receivers, groups)]
        done(*[step(*arguments) for step, *arguments in draw.sample(steps, len(steps))])
        assert not any(rank.wrong_bytes() for rank in (*senders, *receivers))


def test_random_layouts_agree_with_the_oracle_in_every_byte(cluster):
    for seed in range(SEED, SEED + int(os.environ.get("KVFERRY_TEST_CASES", scaled(60, 3)))):
        print(f"KVFERRY_TEST_SEED={seed}")
        with Cluster(cluster.transport) as ranks:
            move_at_random(ranks, random.Random(seed))
