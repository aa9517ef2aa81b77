"""Transfers by block ids between caches of unequal parallelism, block size and head order."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorferry
from buffers import MIB, require_gpu
from harness import ROUTES, on, raises
from kv_reference import describe, heads_of, model_kv, pool_with
from tensorferry import KvLayout, KvPair, Run

pytestmark = pytest.mark.usefixtures("forked_peers")

BASE = KvLayout(layers=2, kv_heads=8, head_size=16, block_size=4, dtype="bfloat16")
SIZES = (1, 2, 4, 8)


def changed(layout=BASE, **fields):
    return dataclasses.replace(layout, **fields)


def ranks_of(layout):
    return [changed(layout, tp_rank=rank) for rank in range(layout.tp_size)]


def hand_off(agent, source, destination, direction, tokens, interleaved=False):
    """From every rank of one group to every rank of the other, within one agent."""
    random = np.random.default_rng(tokens)
    kv, blocks = model_kv(source, tokens), tokens + 1
    from_ids, to_ids = (random.permutation(blocks)[: tokens // each.block_size] for each in (source, destination))
    sources = [pool_with(each, blocks, kv, from_ids, interleaved) for each in ranks_of(source)]
    expected = [pool_with(each, blocks, kv, to_ids) for each in ranks_of(destination)]
    pools = [np.zeros_like(each) for each in expected]
    regions = [agent.register(each) for each in sources + pools]
    theirs = [
        describe(agent, each, sources[each.tp_rank].ctypes.data, blocks, interleaved) for each in ranks_of(source)
    ]
    ours = [describe(agent, each, pools[each.tp_rank].ctypes.data, blocks) for each in ranks_of(destination)]
    if direction == "read":
        transfers = [
            KvPair(cache, theirs[rank]).read(to_ids, from_ids)
            for cache in ours
            for rank in cache.layout.sources(source.tp_size)
        ]
    else:
        transfers = [
            KvPair(cache, ours[rank]).write(from_ids, to_ids)
            for cache in theirs
            for rank in cache.layout.destinations(destination.tp_size)
        ]
    moved = sum(transfer.wait().bytes for transfer in transfers)
    for region in regions:
        agent.deregister(region)
    assert all(map(np.array_equal, pools, expected)), (source, destination)
    assert moved == sum(map(np.count_nonzero, expected)), "a head went twice"


@pytest.mark.parametrize("direction", ["read", "write"])
@pytest.mark.parametrize("heads", [1, 2, 8, "mla"])
def test_every_pair_of_tp_sizes_head_orders_and_block_sizes(new_node, direction, heads):
    agent = new_node("both").agent
    model = changed(kv_heads=1, mla=True, head_size=72) if heads == "mla" else changed(kv_heads=heads)
    orders, block_sizes = itertools.product([False, True], repeat=2), [(4, 4), (2, 8), (6, 4)]
    for *sizes, order, block_size in itertools.product(SIZES, SIZES, orders, block_sizes):
        layouts = (changed(model, tp_size=sizes[i], head_major=order[i], block_size=block_size[i]) for i in (0, 1))
        hand_off(agent, *layouts, direction, tokens=24)


sides = st.fixed_dictionaries(
    {"tp_size": st.sampled_from([1, 2, 3, 4, 6, 12, 24]), "block_size": st.integers(1, 6), "head_major": st.booleans()}
)


@given(sides, sides, st.integers(1, 33), st.sampled_from(["float32", "float8_e4m3fn"]), st.booleans())
def test_odd_shapes(source, destination, head_size, dtype, interleaved):
    model = changed(layers=1, kv_heads=12, head_size=head_size, dtype=dtype)
    tokens = source["block_size"] * destination["block_size"]
    with tensorferry.Agent(paths="local") as agent:
        hand_off(agent, changed(model, **source), changed(model, **destination), "read", tokens, interleaved)


def hold(node, layout, blocks, contents):
    node.buffers[0].write(contents)
    return describe(node.agent, layout, node.buffers[0].address, blocks).description()


# Token-major slices of 256 bytes, a transposition, whole blocks, and cells that are too long for one kernel entry.
SHAPES = [
    ({"tp_size": 1}, {"tp_size": 4, "tp_rank": 2}),
    ({"tp_size": 2, "tp_rank": 1, "head_major": True, "block_size": 32}, {"tp_size": 1}),
    ({"tp_size": 1}, {"tp_size": 1, "block_size": 64}),
    ({"tp_size": 1, "head_major": True, "block_size": 128}, {"tp_size": 1, "head_major": True, "block_size": 256}),
]


@on(ROUTES)
def test_every_path_reshards_in_one_transfer(connect, route):
    link = connect(route, 4 * MIB)
    model, tokens = changed(layers=1, kv_heads=4, head_size=128, block_size=16), 1024
    kv, random = model_kv(model, tokens), np.random.default_rng(1)
    for (near, far), direction in itertools.product(SHAPES, ("read", "write")):
        layouts = changed(model, **near), changed(model, **far)
        blocks = [2 * tokens // each.block_size for each in layouts]
        ids = [random.permutation(count)[: count // 2] for count in blocks]
        common = kv * np.isin(range(4), sorted(set(heads_of(layouts[0])) & set(heads_of(layouts[1]))))[:, None]
        to = 0 if direction == "read" else 1
        before = [pool_with(layouts[i], blocks[i], kv * (i != to), ids[i]) for i in (0, 1)]
        link.near.buffers[0].write(before[0])
        remote = link.peer.kv_cache(link.far.call("apply", hold, layouts[1], blocks[1], before[1]))
        pair = KvPair(describe(link.agent, layouts[0], link.local_region.address, blocks[0]), remote)
        stats = pair.make_transfer(direction, *ids).post().wait()
        assert (stats.path, stats.bytes, remote.layout) == (route.path, np.count_nonzero(common), layouts[1])
        expected = pool_with(layouts[to], blocks[to], common, ids[to])
        assert np.array_equal((link.near, link.far)[to].call("contents")[: len(expected)], expected)


@pytest.mark.parametrize("priority", ["normal", "bulk"])
def test_a_hand_off_that_takes_the_kernel_several_steps(new_node, priority):
    require_gpu()
    node, tokens = new_node("both"), 20_000
    model = changed(kv_heads=16, head_size=4, block_size=2)
    kv, ids = model_kv(model, tokens), np.random.default_rng(1).permutation(tokens // 2)
    caches = []
    for layout, contents in ((changed(model, head_major=True), kv * 0), (model, kv)):
        region = node.add("vram", kv.size)
        node.buffers[-1].write(pool_with(layout, len(ids), contents, ids))
        caches.append(describe(node.agent, layout, region.address, len(ids)))
    assert KvPair(*caches).read(ids[::-1], ids[::-1], priority=priority).wait().pieces == kv.size // 8
    assert np.array_equal(node.contents(0), pool_with(caches[0].layout, len(ids), kv, ids))


@pytest.fixture
def cache(new_node):
    agent = new_node("both").agent
    return lambda blocks=8, **fields: describe(
        agent,
        layout := changed(**fields),
        agent.register(np.zeros(layout.planes * layout.block_bytes * blocks, np.uint8)).address,
        blocks,
    )


def test_a_sequence_may_end_within_the_larger_block(cache):
    pair = KvPair(cache(block_size=2), cache(block_size=8))
    assert pair.read([0, 1, 2, 3, 4], [0, 1]).wait().bytes == 5 * 4 * changed(block_size=2).block_bytes
    assert pair.read([], []).wait().bytes == 0
    for local, remote in (([0, 1, 2, 3], [0, 1]), ([0, 1, 2, 3, 4], [0]), ([], [0])):
        with raises("INVALID_ARGUMENT", "unequal: . local blocks of 2 tokens, . remote blocks of 8"):
            pair.read(local, remote)
    for local, remote, cause in (([8], [0], "local block 8"), ([0], [-1], "remote block -1"), (None, None, "listed")):
        with raises("INVALID_ARGUMENT", cause):
            pair.read(local, remote)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"layers": 3}, "layers is 2 in the local one and 3"),
        ({"kv_heads": 4}, "kv_heads is 8"),
        ({"head_size": 32}, "head_size is 16"),
        ({"dtype": np.float16}, "bfloat16 in the local one and float16"),
        ({"mla": True, "kv_heads": 1}, "mla is false"),
        ({"tp_size": 4, "tp_rank": 2}, "has heads 0 to 3, and rank 2 of 4 has heads 4 to 5"),
    ],
)
def test_an_impossible_pair_is_refused_when_it_is_set_up(cache, fields, cause):
    with raises("INVALID_ARGUMENT", cause):
        KvPair(cache(tp_size=2), cache(**fields))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tp_size": 3}, "8 KV heads cannot be shared evenly among 3"),
        ({"tp_rank": 1}, "tp_rank 1 is not below"),
        ({"block_size": 0}, "block_size must be from 1"),
        ({"layers": -1}, "layers cannot be -1"),
        ({"mla": True}, "with MLA kv_heads is 1"),
        ({"dtype": "bf16"}, "one of float32, float16, bfloat16"),
        ({"block_size": 65536, "head_size": 65536}, "a block can have at most"),
    ],
)
def test_an_impossible_layout_is_refused(fields, cause):
    with raises("INVALID_ARGUMENT|LIMIT_EXCEEDED", cause):
        changed(**fields)


def test_planes_that_do_not_fit_the_layout_are_refused(new_node):
    agent, size = new_node("owner").agent, BASE.block_bytes
    start = agent.register(np.zeros(32 * size, np.uint8)).address
    good = [Run(start + plane * 8 * size, size, size, 8) for plane in range(4)]
    for last, code, cause in (
        ([], "INVALID_ARGUMENT", "have 4 planes, not 3"),
        ([good[3]._replace(length=size // 2)], "INVALID_ARGUMENT", "plane 3 has blocks of 512 bytes"),
        ([good[3]._replace(count=7)], "INVALID_ARGUMENT", "plane 3 differs"),
        ([good[0]], "INVALID_ARGUMENT", "planes 0 and 3 overlap"),
        ([good[3]._replace(address=good[3].address + 1)], "NOT_REGISTERED", "plane 3"),
    ):
        with raises(code, cause):
            agent.kv_cache(BASE, good[:3] + last)


def test_planes_may_be_views_of_an_engines_tensors(new_node):
    torch = pytest.importorskip("torch")
    agent = new_node("both").agent
    layout = changed(dtype=torch.bfloat16)
    by_kind = torch.randn(2, 2, 6, 4, 8, 16).bfloat16()  # [layer, key or value, block, token, head, element]
    by_block = torch.zeros(2, 6, 2, 8, 4, 16).bfloat16()  # [layer, block, key or value, head, token, element]
    agent.register(by_kind), agent.register(by_block)
    planes = [plane for layer in by_block for plane in layer.unbind(1)]
    source = agent.kv_cache(layout, by_kind.flatten(0, 1))
    KvPair(agent.kv_cache(changed(layout, head_major=True), planes), source).read(range(6), range(6)).wait()
    assert torch.equal(by_block.permute(0, 2, 1, 4, 3, 5), by_kind)
    with raises("INVALID_ARGUMENT", r"head_major=False a block lies in memory as \[4, 8\], not as \[8, 4\]"):
        agent.kv_cache(layout, planes)


def test_a_description_outlives_neither_its_registration_nor_its_agent(new_node):
    near, far = new_node("near"), new_node("far")
    description = describe(far.agent, BASE, far.add("dram", MIB).address, 8).description()
    peer = near.agent.add_peer(far.metadata())
    pair = KvPair(describe(near.agent, BASE, near.add("dram", MIB).address, 8), peer.kv_cache(description))
    with raises("BAD_METADATA", "damaged"):
        peer.kv_cache(description[:-1])
    far.deregister()
    far.register_again()
    with raises("STALE"):
        pair.read([0], [0]).wait()
    with raises("STALE", "lacks the region of plane 0"):
        near.agent.add_peer(far.metadata()).kv_cache(description)
    with raises("STALE", "not from this start"):
        near.agent.add_peer(new_node("far").metadata()).kv_cache(description)


def test_a_description_does_not_grow_with_the_blocks(new_node):
    node, layout = new_node("owner"), changed(layers=80, kv_heads=1, head_size=1, block_size=1)
    address = node.add("dram", layout.planes * layout.block_bytes * 40_000).address
    few, many = (describe(node.agent, layout, address, blocks).description() for blocks in (2, 40_000))
    assert len(few) == len(many) < 4096
