"""The right bytes arrive, and no others, on every path for every pairing of memory."""

import numpy as np
import pytest

from buffers import KIB, MIB, noise
from harness import EVERY_ROUTE, LIBFABRIC_SHM, ROUTES, on

pytestmark = pytest.mark.usefixtures("forked_peers")

LENGTH = 24 * MIB


def lay_out(random, lengths):
    """Disjoint offsets of any alignment, in random order."""
    order = random.permutation(len(lengths))
    ends = np.cumsum(lengths[order] + random.integers(0, 40, len(lengths)))
    offsets = np.empty_like(ends)
    offsets[order] = ends - lengths[order]
    return offsets


def shapes(random):
    yield "one byte", np.array([1])
    yield "tiny", random.integers(0, 70, 9000)
    yield "small", random.integers(200, 5000, 1500)
    yield "medium", random.integers(9 * KIB, 80 * KIB, 150)
    yield "large", random.integers(MIB, 5 * MIB, 4)


def holds_only(node, origins, targets, lengths):
    """Runs in the node's process, since sending a large buffer through a pipe is slow under ASan."""
    found = node.contents()
    sent, expected = noise(2, len(found)), np.zeros_like(found)
    for origin, target, length in zip(origins, targets, lengths, strict=True):
        expected[target : target + length] = sent[origin : origin + length]
    return np.array_equal(found, expected)


def check_both_directions(link, shape, lengths, local_offsets, remote_offsets):
    local = link.agent.prepare(np.column_stack((link.local_region.address + local_offsets, lengths)))
    remote = link.peer.prepare(np.column_stack((link.remote_region.address + remote_offsets, lengths)))
    for direction, source, destination, origins, targets in (
        ("read", link.far, link.near, remote_offsets, local_offsets),
        ("write", link.near, link.far, local_offsets, remote_offsets),
    ):
        source.call("fill", 2)
        destination.call("fill", None)
        stats = link.agent.make_transfer(direction, local, remote).post().wait()

        assert destination.call("apply", holds_only, origins, targets, lengths), (direction, shape)
        assert (stats.path, stats.bytes) == (link.route.path, lengths.sum())


@on(EVERY_ROUTE)
def test_pieces_of_any_size_and_alignment(connect, route):
    link = connect(route, 6 * MIB)
    random = np.random.default_rng(1)
    lengths = np.concatenate((random.integers(0, 70, 300), random.integers(70, 9000, 300), [2 * MIB + 5]))
    check_both_directions(link, "mixed", lengths, lay_out(random, lengths), lay_out(random, lengths))


@on([*ROUTES, LIBFABRIC_SHM])
def test_each_size_class(connect, route):
    link = connect(route, LENGTH)
    random = np.random.default_rng(2)
    for shape, lengths in shapes(random):
        check_both_directions(link, shape, lengths, lay_out(random, lengths), lay_out(random, lengths))


@on([*ROUTES, LIBFABRIC_SHM])
@pytest.mark.parametrize("block", [16, 48, 512, 72 * KIB])
def test_shuffled_blocks(connect, route, block):
    count = min(LENGTH // block, 100_000)
    link = connect(route, count * block)
    random = np.random.default_rng(3)
    mine, theirs = random.permutation(count).astype(np.int32), random.permutation(count)
    stats = link.agent.read(*link.lists(block), mine, theirs).wait()
    assert stats.pieces == count
    expected = noise(1, link.length).reshape(count, block)[theirs]
    assert np.array_equal(link.near.contents().reshape(count, block)[mine], expected)


@on([*ROUTES, LIBFABRIC_SHM])
def test_one_transfer_spans_regions_of_different_kinds(connect, route):
    link = connect(route, MIB, paths=route.path if route.path in ("tcp", "unix") else "all")
    kinds = ["dram", route.remote, "shared", route.local]
    remote = [link.far.call("add", kind, MIB, seed) for seed, kind in enumerate(kinds)]
    local = [link.near.add(kind, MIB) for kind in reversed(kinds)]
    peer = link.agent.add_peer(link.far.call("metadata"))
    order = np.random.default_rng(4).permutation(len(kinds) * 256)
    link.agent.read(
        link.agent.prepare([region.blocks(4096) for region in local]),
        peer.prepare([region.blocks(4096) for region in remote]),
        order,
        order,
    ).wait()
    for seed in range(len(kinds)):
        assert np.array_equal(link.near.contents(seed + 1), noise(seed, MIB))


@on([*ROUTES, LIBFABRIC_SHM])
def test_many_transfers_run_at_once_in_both_directions(connect, route):
    link = connect(route, LENGTH)
    link.near.fill(2)
    lists = link.lists(32 * KIB)
    groups = np.arange(len(lists[0])).reshape(-1, 4)
    start = link.agent.read, link.agent.write
    for transfer in [start[number % 2](*lists, group, group) for number, group in enumerate(groups)]:
        transfer.wait()
    expected = noise(1, LENGTH).reshape(len(groups), -1)
    expected[1::2] = noise(2, LENGTH).reshape(len(groups), -1)[1::2]
    assert np.array_equal(link.near.contents(), expected.ravel())
    assert np.array_equal(link.far.call("contents"), expected.ravel())
