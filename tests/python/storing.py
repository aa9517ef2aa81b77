"""What the tests of files and objects share."""

import numpy as np

import tensorferry
from buffers import HOST_KINDS, require_gpu
from harness import PATIENCE


def add(node, kind, length, seed=None):
    if kind not in HOST_KINDS:
        require_gpu()
    return node.add(kind, length, seed)


def whole(agent, direction, region, stored, **post):
    """Posts a transfer of a whole region, to or from the start of a file or an object."""
    lists = agent.prepare(region), agent.prepare_stored(stored.blocks(region.length))
    return agent.make_transfer(direction, *lists).post(**post)


def each_its_own(agent, direction, region, places):
    """Posts a transfer between equal shares of a region and several files or objects."""
    share = region.length // len(places)
    stored = agent.prepare_stored(place.blocks(share) for place in places)
    return agent.make_transfer(direction, agent.prepare(region.blocks(share)), stored).post()


def move_pieces(agent, direction, region, stored, pieces):
    """`pieces` are rows of (offset in the region, offset in storage, length)."""
    local = agent.prepare([(region.address + at, length) for at, _, length in pieces])
    remote = agent.prepare_stored(tensorferry.StoredRun(stored, offset, length) for _, offset, length in pieces)
    return agent.make_transfer(direction, local, remote).post().wait(PATIENCE)


def random_pieces(seed, total, gaps):
    """Shuffled pieces of all sizes and alignments. They overlap on neither side, and end below 2 * total."""
    random = np.random.default_rng(seed)
    lengths = []
    while sum(lengths) < total // 2:
        length = int(random.choice([0, 1, 511, 576, 4096, 4097, 65536, total // 5, total // 3 + 3]))
        lengths += [length] * (1 if length > 5000 else int(random.integers(1, 40)))

    def spread(order, with_gaps):
        starts, end = np.zeros(len(lengths), int), 0
        for index in order:
            starts[index] = end + (random.choice([1, 100, 4096]) if with_gaps and random.random() < 0.1 else 0)
            end = starts[index] + lengths[index]
        return starts.tolist()

    count = len(lengths)
    pieces = list(zip(spread(random.permutation(count), True), spread(range(count), gaps), lengths, strict=True))
    return [pieces[index] for index in random.permutation(count)]


def copy_pieces(source, destination, pieces, direction):
    for at, offset, length in pieces:
        read, write = (at, offset) if direction == "write" else (offset, at)
        destination[write : write + length] = source[read : read + length]
    return destination


def codes(transfer):
    return {stored.name.rsplit("/", 1)[1]: error.code.name for stored, error in transfer.failures().items()}
