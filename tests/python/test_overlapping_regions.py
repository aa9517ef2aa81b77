"""Registrations that overlap: when one goes, the bytes that another still covers stay within reach."""

import dataclasses

import numpy as np
import pytest

import tensorferry
from buffers import KIB, MIB, noise
from harness import PATIENCE, REMOTE_ROUTES, ROUTES, Route, ending, frozen, on, raises
from kv_reference import describe, model_kv, pool_with

pytestmark = pytest.mark.usefixtures("forked_peers")

BLOCK = 4 * KIB
LENGTH = 64 * BLOCK
# A deregistration shows in the owner's table, or in its reply.
DIRECT_AND_FRAMED = [Route("shm", "dram", "dram"), Route("tcp", "dram", "dram")]


def register(node, offset, length, read_only=False):
    return node.agent.register_address(node.buffers[0].address + offset, length, read_only=read_only)


def deregister(node, *regions):
    for region in regions:
        node.agent.deregister(region, PATIENCE)


def moves_both_ways(link, local, remote, window=slice(None)):
    """Checks the bytes in the window, and that none outside it change."""
    for seed, (direction, source, sink) in enumerate((("read", link.far, link.near), ("write", link.near, link.far))):
        source.call("fill", 10 + seed)
        sink.call("fill", None)
        backwards = np.arange(len(local))[::-1]
        stats = link.agent.make_transfer(direction, local, remote, backwards, backwards).post().wait(PATIENCE)
        assert stats.path == link.route.path
        expected = np.zeros(link.length, np.uint8)
        expected[window] = noise(10 + seed, link.length)[window]
        assert np.array_equal(sink.call("contents"), expected)


@on(ROUTES)
def test_an_arena_serves_the_lists_of_a_view_that_is_gone(connect, route):
    link = connect(route, LENGTH)
    offset, length = BLOCK + 24, 8 * BLOCK  # The pieces are less aligned in the arena than in the view.
    near, far = (node.call("apply", register, offset, length) for node in (link.near, link.far))
    link.agent.add_peer(link.far.call("metadata"))
    lists = link.agent.prepare(near.blocks(BLOCK)), link.peer.prepare(far.blocks(BLOCK))
    for node, view in ((link.far, far), (link.near, near)):
        node.call("apply", deregister, view)
        moves_both_ways(link, *lists, slice(offset, offset + length))
    link.far.call("deregister")
    with raises("STALE", "deregistered"):
        link.agent.read(*lists).wait(PATIENCE)


@on(ROUTES)
def test_later_views_serve_the_lists_of_an_arena_that_is_gone(connect, route):
    link = connect(route, LENGTH)
    lists = link.lists(BLOCK)
    quarter = LENGTH // 4
    for node in (link.near, link.far):
        views = [node.call("apply", register, at, quarter) for at in range(0, LENGTH, quarter)]
        node.call("deregister")
    link.agent.add_peer(link.far.call("metadata"))
    moves_both_ways(link, *lists)

    link.far.call("apply", deregister, views[-1])
    link.near.fill(None)
    with raises("STALE"):
        link.agent.read(*lists).wait(PATIENCE)
    assert not link.near.contents().any()
    link.agent.read(*lists, range(48), range(48)).wait(PATIENCE)
    assert np.array_equal(link.near.contents()[: 3 * quarter], link.far.call("contents")[: 3 * quarter])


@on(DIRECT_AND_FRAMED)
@pytest.mark.parametrize("side", ["near", "far"])
def test_a_region_that_came_after_the_deregistration_serves_no_old_list(connect, route, side):
    link = connect(route, LENGTH)
    lists, node = link.lists(BLOCK), getattr(link, side)
    node.call("apply", register, 0, BLOCK)  # So that the owner has an overlap to remember.
    node.call("deregister")
    node.call("register_again")
    link.agent.add_peer(link.far.call("metadata"))
    with raises("STALE"):
        link.agent.read(*lists, [1], [1]).wait(PATIENCE)
    assert not link.near.contents().any()


@on(DIRECT_AND_FRAMED)
@pytest.mark.parametrize(("side", "refused", "allowed"), [("near", "read", "write"), ("far", "write", "read")])
def test_a_read_only_region_takes_over_no_destination(connect, route, side, refused, allowed):
    link = connect(route, LENGTH)
    lists, node = link.lists(BLOCK), getattr(link, side)
    node.call("apply", register, 0, LENGTH, True)
    node.call("deregister")
    link.agent.add_peer(link.far.call("metadata"))
    before = node.call("contents")
    assert ending(link.agent.make_transfer(refused, *lists).post()) == "STALE"
    assert ending(link.agent.make_transfer(allowed, *lists).post()) == "done"
    assert all(np.array_equal(each.call("contents"), before) for each in (link.near, link.far))


@on([route for route in ROUTES if not route.variant and route.local == route.remote])
@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_running_transfer_outlives_its_views(connect, route, direction):
    link = connect(route, 4 * MIB)
    near, far = (node.call("apply", register, 0, link.length) for node in (link.near, link.far))
    link.agent.add_peer(link.far.call("metadata"))
    link.peer.paths()
    link.near.fill(2)
    picks = np.tile(np.arange(64)[::-1], 24)
    transfer = link.agent.make_transfer(direction, *link.lists(), picks, picks).post(notify="once")
    deregister(link.near, near)
    link.far.call("apply", deregister, far)
    assert transfer.wait(PATIENCE).path == route.path
    expected = noise(1 if direction == "read" else 2, link.length)
    assert all(np.array_equal(node.call("contents"), expected) for node in (link.near, link.far))
    link.peer.notify("end")
    assert link.far.call("messages", 2) == [b"once", b"end"]


@on([route for route in REMOTE_ROUTES if route.path == "tcp"])
def test_a_frozen_peer_does_not_keep_a_view_and_the_last_region_still_stops_the_read(connect, route):
    link = connect(route, LENGTH)
    view = register(link.near, 0, LENGTH)
    link.peer.paths()
    with frozen(link.far):
        transfer = link.transfer("read", BLOCK).post()
        deregister(link.near, view)
        assert not transfer.poll()
        link.near.deregister()
        assert ending(transfer) == "STALE"
    link.far.call("contents")
    assert not link.near.contents().any()


def test_copies_within_an_agent_and_to_a_file(new_node, tmp_path):
    node = new_node("node")
    node.add("dram", 2 * LENGTH, 1)
    agent, views = node.agent, [register(node, at, LENGTH) for at in (0, LENGTH)]
    first, second = (agent.prepare(view.blocks(BLOCK)) for view in views)
    file = agent.register_file(tmp_path / "file", create=True)
    transfers = (
        agent.make_transfer("write", first, second),
        agent.make_transfer("write", second, agent.prepare_stored(file.blocks(BLOCK, count=64))),
    )
    deregister(node, *views)
    for transfer in transfers:
        transfer.post().wait(PATIENCE)
    assert (tmp_path / "file").read_bytes() == noise(1, 2 * LENGTH)[:LENGTH].tobytes()
    node.deregister()
    assert [ending(transfer.post()) for transfer in transfers] == ["STALE", "STALE"]


def test_a_resharding_pair_moves_to_the_regions_of_single_blocks(new_node):
    agent = new_node("node").agent
    source = tensorferry.KvLayout(layers=2, kv_heads=4, head_size=16, block_size=4, dtype="bfloat16")
    destination, kv = dataclasses.replace(source, head_major=True), model_kv(source, 8)
    pool, expected = pool_with(source, 3, kv, [2, 0]), pool_with(destination, 3, kv, [0, 1])
    copy = np.zeros_like(expected)
    arenas = [agent.register(each) for each in (pool, copy)]
    pair = tensorferry.KvPair(
        describe(agent, destination, copy.ctypes.data, 3), describe(agent, source, pool.ctypes.data, 3)
    )
    for arena in arenas:
        for address in range(arena.address, arena.address + arena.length, arena.length // 12):
            agent.register_address(address, arena.length // 12)
        agent.deregister(arena)
    pair.read([0, 1], [2, 0]).wait(PATIENCE)
    assert np.array_equal(copy, expected)
