"""The placement table: which replica a token takes, the load, and steps after a rank is lost."""

import ctypes

import numpy as np
import pytest

from buffers import require_fake_driver
from harness import raises
from moe_harness import LAYOUTS, at_once, small_shape
from tensorferry.testing.moe import reference

EXPERTS = 6
SHAPE = small_shape(ranks=3, experts_per_rank=4, hidden=16)
TABLE = np.arange(12) % EXPERTS  # Ranks 0 and 1 alone have experts 0 and 1.


def expected_slots(table, ids, rank, live_ranks, per_rank=4):
    slots = np.full_like(ids, -1)
    for (token, k), expert in np.ndenumerate(ids):
        if expert >= 0:
            replicas = np.flatnonzero(table == expert)
            live = [slot for slot in replicas if slot // per_rank in live_ranks] or replicas[:1]
            slots[token, k] = live[(token + rank) % len(live)]
    return slots


def random_table(random, experts, slots):
    return random.permutation(np.append(np.arange(experts), random.integers(-1, experts, slots - experts)))


def placed(lockstep, shape=SHAPE, **options):
    group = lockstep(shape, **options)
    for rank in group.ranks:
        rank.set_placement(TABLE, experts=EXPERTS)
    return group


def find(group, rank, ids, **keywords):
    return group.device.read(rank.find_slots(*group.upload([ids]), **keywords))


def load_of(group, rank, sizes=EXPERTS, **keywords):
    (load,) = group.upload([np.full(sizes, -1, np.int64)])
    rank.read_load(load, **keywords)
    return group.device.read(load)


def logical_batches(group, tokens=(9, 5, 0)):
    random = np.random.default_rng(0)
    batches = [reference.random_batch(group.shape, random, count) for count in tokens]
    return [batch._replace(ids=batch.ids % EXPERTS) for batch in batches]


def run_step(group, ranks, batches, before_combine=lambda: None):
    """Gives the sums. An expert's answer depends on which expert it is, and not on its slot."""
    sent = []
    for rank in ranks:
        x, ids, weights = group.upload(batches[rank.rank])
        sent.append(rank.send_dispatch(x, group.keep(rank.find_slots(ids)), weights))
    arrivals = group.receive(group.keep(sent))
    group.device.synchronize()
    before_combine()
    replies = []
    for rank, got in zip(ranks, arrivals, strict=True):
        rows = group.device.read(got.rows)
        experts = np.repeat(TABLE.reshape(3, 4)[rank.rank], rows.shape[1])
        (y,) = group.upload([reference.answer(rows.reshape(len(experts), -1), experts).reshape(rows.shape)])
        replies.append(rank.send_combine(y, got.handle))
    return [group.device.read(sums) for sums in group.receive(group.keep(replies))]


def check_exact_step(group, ranks, batches):
    for rank, sums in zip(ranks, run_step(group, ranks, batches), strict=True):
        rank.check()
        np.testing.assert_array_equal(sums, reference.combined(SHAPE, batches[rank.rank], range(3)))


def test_slots_and_load_follow_the_rule_for_any_table_and_mask(lockstep):
    group, random = lockstep(SHAPE), np.random.default_rng(1)
    rank, load = group.ranks[1], np.zeros((2, EXPERTS), np.int64)
    for round in range(12):
        table = np.stack([random_table(random, EXPERTS, 12) for _ in load])
        rank.set_placement(table, experts=EXPERTS)
        masked = [peer for peer in (0, 2) if random.random() < 0.4]
        rank.unmask([0, 2])
        rank.mask(masked)
        tokens, layer = (0, 1, 7, 300)[round % 4], round // 2 % 2
        ids = random.integers(-1, EXPERTS, (tokens, 3)).astype(np.int32 if round % 3 else np.int64)
        slots = find(group, rank, ids, layer=layer)
        assert slots.dtype == ids.dtype
        np.testing.assert_array_equal(slots, expected_slots(table[layer], ids, 1, {0, 1, 2} - set(masked)))
        load[layer] += np.bincount(ids[ids >= 0], minlength=EXPERTS)
        np.testing.assert_array_equal(load_of(group, rank, load.shape, reset=round == 7), load)
        load *= round != 7


def test_a_large_table_with_ranks_beyond_the_first_warp(lockstep):
    group = lockstep(small_shape(ranks=34, experts_per_rank=20, hidden=8, max_tokens=1), connect=False)
    live, random = [0, 31, 33], np.random.default_rng(2)
    at_once(*(lambda rank=rank: group.ranks[rank].connect(live) for rank in live))
    table = np.stack([random_table(random, 15, 680) for _ in range(3)])
    group.ranks[33].set_placement(table, experts=15)
    ids = np.tile(np.arange(15), (6, 1))
    for layer, held in enumerate(table):
        found = find(group, group.ranks[33], ids, layer=layer)
        np.testing.assert_array_equal(found, expected_slots(held, ids, 33, live, 20))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_reach_their_slots_in_every_layout(lockstep, layout):
    group = placed(lockstep, small_shape(layout, ranks=3, experts_per_rank=4, hidden=16))
    pairs = zip(group.ranks, logical_batches(group), strict=True)
    group.run_rounds([batch._replace(ids=find(group, rank, batch.ids)) for rank, batch in pairs])


def test_a_graph_follows_the_table_and_the_mask_in_stream_order(lockstep):
    group = placed(lockstep)
    rank, ids = group.ranks[0], np.tile(np.arange(EXPERTS), (4, 1))
    given, slots, *seen = group.upload([ids] * 5)
    replay = group.device.capture(lambda: rank.find_slots(given, out=slots))
    changes = (lambda: None, lambda: rank.set_placement(TABLE[::-1], experts=EXPERTS), lambda: rank.mask(1))
    for change, copy in zip(changes, seen, strict=True):
        change()
        replay()
        group.device.copy(copy, slots)
    states = (TABLE, [0, 1, 2]), (TABLE[::-1], [0, 1, 2]), (TABLE[::-1], [0, 2])
    for (table, live), copy in zip(states, seen, strict=True):
        np.testing.assert_array_equal(group.device.read(copy), expected_slots(table, ids, 0, live))
    assert load_of(group, rank).tolist() == [12] * EXPERTS


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_only_a_lookup_lets_the_next_kernel_start_early(lockstep):
    require_fake_driver()
    allowed = ctypes.CDLL("libcuda.so.1").fake_cuda_early_starts_allowed
    group, before = lockstep(SHAPE, connect=False), allowed()
    rank = group.ranks[0]
    with raises("INVALID_ARGUMENT", "first placement cannot be captured"):
        group.device.capture(lambda: rank.set_placement(TABLE, experts=EXPERTS))
    rank.set_placement(TABLE, experts=EXPERTS)
    load_of(group, rank)
    assert allowed() == before
    find(group, rank, np.zeros((1, 1), np.int32))
    assert allowed() > before


@pytest.mark.parametrize("when", ["before the dispatch", "before the combine"])
def test_the_step_that_loses_a_rank_is_reported_and_later_ones_are_exact(lockstep, when):
    group = placed(lockstep)
    batches, (first, victim, idle) = logical_batches(group), group.ranks
    check_exact_step(group, group.ranks, batches)
    if when == "before the dispatch":
        victim.close()
        sums = run_step(group, [first, idle], batches)
    else:
        x, ids, weights = group.upload(batches[1])
        group.keep(victim.send_dispatch(x, ids, weights))
        sums = run_step(group, [first, idle], batches, victim.close)
    assert (sums[0] != reference.combined(SHAPE, batches[0], range(3))).any()
    for rank in (first, idle):
        with raises("PEER_LOST", "rank 1 is masked"):
            rank.check()
        rank.mask(1)
    check_exact_step(group, [first, idle], batches)

    new = group.new_rank(1)
    new.set_placement(TABLE, experts=EXPERTS)
    at_once(new.connect, lambda: first.connect(1), lambda: idle.connect(1))
    check_exact_step(group, [first, new, idle], batches)
    assert 1 in find(group, first, batches[0].ids) // 4


def test_an_expert_without_a_live_replica_is_named_until_it_has_one(lockstep):
    group = placed(lockstep, nan_for_missing=True)
    rank, batches = group.ranks[2], logical_batches(group, (0, 0, 3))
    batches[2].ids[...] = [[2, 3, 4], [2, 1, 5], [4, 5, -1]]
    rank.mask([0, 1])
    for _ in range(2):
        (sums,) = run_step(group, [rank], batches)
        assert np.isnan(reference.from_bf16(sums)).all(1).tolist() == [False, True, False]
        with raises("PEER_LOST", "no active rank had a replica of expert 1 of layer 0$"):
            rank.check()
    rank.set_placement([0, 3, *[-1] * 6, 1, 2, 4, 5], experts=EXPERTS)
    assert find(group, rank, np.array([[1]])).tolist() == [[8]]
    rank.check()


def test_many_experts_without_a_live_replica_are_counted(lockstep):
    group = lockstep(small_shape(experts_per_rank=10), connect=False)
    rank = group.ranks[0]
    rank.set_placement([range(20)] * 2, experts=20)
    find(group, rank, np.arange(20)[None], layer=1)
    with raises("PEER_LOST", "of expert 10 of layer 1, .* expert 17 of layer 1 and 2 more$"):
        rank.check()


def test_slots_from_before_a_mask_are_reported_but_not_dispatches_from_before_the_table(lockstep):
    group = lockstep(SHAPE)
    rank, (x, ids, _) = group.ranks[0], group.upload(logical_batches(group)[0])
    rank.mask([1, 2])
    group.keep(rank.dispatch(x, ids))
    rank.set_placement(TABLE, experts=EXPERTS)
    rank.check()
    rank.unmask(2)
    slots = rank.find_slots(ids)
    rank.mask(2)
    group.keep(rank.dispatch(x, slots))
    group.device.synchronize()
    with raises("PEER_LOST", "left out its tokens for rank 2, which was not active$"):
        rank.check()
    rank.check()


def test_a_bad_table_is_refused_and_the_old_one_stays(lockstep):
    group = lockstep(SHAPE)
    rank, good = group.ranks[0], np.stack([TABLE, TABLE])
    rank.set_placement(good, experts=EXPERTS)
    other = TABLE[::-1]
    for table, experts, cause in [
        ([other, np.where(TABLE == 4, -1, TABLE)], 6, "expert 4 of layer 1 has no replica"),
        ([other, [*TABLE[:11], 6]], 6, "slot 11 of layer 1 holds expert 6, but the experts are 0 to 5"),
        ([other, [-2, *TABLE[1:]]], 6, "slot 0 of layer 1 holds expert -2"),
        ([other, [1 << 32, *TABLE[1:]]], 6, "holds expert 4294967296"),
        (good[:, :11], 6, r"shape \[2, 11\]; with 3 ranks of 4 slots"),
        (good[None], 6, r"shape \[1, 2, 12\]"),
        ([other, TABLE[:11]], 6, "layers differ in length"),
        (good / 1, 6, "must hold integers"),
        (other, 6, "1 layers of 6 experts, but the first had 2 of 6"),
        (good % 5, 5, "2 layers of 5 experts, but the first had 2 of 6"),
        (good, 0, "at least one of each"),
        ([other] * 257, 6, "257 layers; the limit is 256"),
    ]:
        with raises("INVALID_ARGUMENT|LIMIT_EXCEEDED", cause):
            rank.set_placement(table, experts=experts)
    ids = np.arange(EXPERTS)[None]
    np.testing.assert_array_equal(find(group, rank, ids), ids)
    assert load_of(group, rank, (2, EXPERTS)).sum() == EXPERTS


def test_bad_lookups(lockstep):
    group = lockstep(SHAPE)
    rank = group.ranks[0]
    ids, narrow, wide, load = group.upload(
        [
            np.array([[6, -2, 1 << 32], [1, -1, 0]]),
            np.zeros((2, 3), np.int32),
            np.zeros((3, 33), np.int64),
            np.arange(5),
        ]
    )
    with raises("INVALID_ARGUMENT", "expert 12 of layer 0 has no replica"):
        rank.set_placement(range(12), experts=(1 << 31) - 1)
    for call in (lambda: rank.find_slots(ids), lambda: rank.read_load(load)):
        with raises("INVALID_ARGUMENT", "has no placement"):
            call()
    rank.set_placement(TABLE, experts=EXPERTS)
    flat = wide.reshape(-1, 1)
    for call, cause in [
        (lambda: rank.find_slots(ids, layer=1), "no layer 1"),
        (lambda: rank.find_slots(load), r"ids has the shape \[5\]"),
        (lambda: rank.find_slots(ids, out=narrow), "out has the type int32"),
        (lambda: rank.find_slots(flat[:4], out=flat[1:5]), "slots overlap"),
        (lambda: rank.find_slots(wide), "3 tokens with 33 choices"),
        (lambda: rank.read_load(load), r"it must be \[6\]"),
    ]:
        with raises("INVALID_ARGUMENT|LIMIT_EXCEEDED", cause):
            call()
    assert group.device.read(rank.find_slots(ids, out=ids)).tolist() == [[-1, -1, -1], [7, -1, 6]]
    with raises("INVALID_ARGUMENT", "expert id out of range"):
        rank.check()
    assert load_of(group, rank).tolist() == [1, 1, 0, 0, 0, 0]
    rank.close()
    with raises("RELEASED"):
        rank.find_slots(ids)
