"""A call with few tokens is one kernel on a GPU. Its peers here make split calls, so that all fit on one stream."""

import ctypes

import numpy as np
import pytest

from buffers import require_fake_driver
from harness import raises
from moe_harness import LAYOUTS, PATIENCE, Emulated, at_once, small_shape
from tensorferry.testing.moe import reference

pytestmark = pytest.mark.parametrize("device", ["gpu"], indirect=True)


@pytest.fixture(params=["one after the other", "side by side"])
def blocks(request, device, cleanup):
    """How the fake driver runs them. In the first way one block takes all shares of a send phase."""
    if device is Emulated:
        choose = ctypes.CDLL("libcuda.so.1").fake_cuda_run_blocks_side_by_side
        choose(request.param == "side by side")
        cleanup.callback(choose, False)
    elif request.param != "side by side":
        require_fake_driver()


def batches_of(group, sizes):
    random = np.random.default_rng(sizes)
    return [reference.random_batch(group.shape, random, size) for size in sizes]


def with_one_whole(whole, calls, operation, **keywords):
    """`calls` has an exchange and its arguments for each rank. Gives their results."""
    others = calls[:whole] + calls[whole + 1 :]
    sent = [getattr(rank, f"send_{operation}")(*arguments, **keywords) for rank, arguments in others]
    rank, arguments = calls[whole]
    own = getattr(rank, operation)(*arguments, **keywords)
    results = [each.receive() for each in sent]
    return [*results[:whole], own, *results[whole:]]


def run_round(group, whole, batches, format="bf16", exposes=False):
    def to_send(rank, rows):
        if not exposes:
            return rows
        exposed = rank.send_buffer(rows.shape, rows.dtype)
        group.device.copy(exposed, rows)
        return exposed

    inputs = zip(group.ranks, map(group.upload, batches), strict=True)
    calls = [(rank, (to_send(rank, x), *routes)) for rank, (x, *routes) in inputs]
    arrivals = group.keep(with_one_whole(whole, calls, "dispatch", format=format))
    answers = zip(group.ranks, group.check_arrivals(arrivals, batches, format), arrivals, strict=True)
    calls = [(rank, (to_send(rank, y), got.handle)) for rank, y, got in answers]
    group.check_sums(group.keep(with_one_whole(whole, calls, "combine")), batches)
    for rank in group.ranks:
        rank.check()


@pytest.mark.parametrize(("tokens", "exposes", "kernels"), [(4, False, 1), (5, False, 2), (40, True, 1)])
def test_few_tokens_or_exposed_rows_take_one_kernel(lockstep, tokens, exposes, kernels):
    require_fake_driver()
    launches = ctypes.CDLL("libcuda.so.1").fake_cuda_launches
    group = lockstep(small_shape("rank_major", ranks=1, max_tokens=40), moe_send_buffer_mib=1)
    (rank,), (x, *routes) = group.ranks, group.upload(batches_of(group, [tokens])[0])

    def counted(call, rows, *arguments):
        rows = rank.send_buffer(rows.shape, rows.dtype) if exposes else rows
        before = launches()
        result = group.keep(call(rows, *arguments))
        assert launches() == before + kernels
        return result

    arrivals = counted(rank.dispatch, x, *routes)
    counted(rank.combine, arrivals.rows, arrivals.handle)
    group.device.synchronize()


def test_several_blocks_share_the_sum_of_one_token(lockstep):
    require_fake_driver()
    group = lockstep(small_shape(ranks=1, hidden=1024), sm_budget=8)
    run_round(group, 0, batches_of(group, [1]))
    assert ctypes.CDLL("libcuda.so.1").fake_cuda_latest_blocks() == 4


def test_a_send_buffer_that_has_been_read_does_not_hold_up_the_next_kernel(lockstep):
    require_fake_driver()
    allowed = ctypes.CDLL("libcuda.so.1").fake_cuda_early_starts_allowed
    group = lockstep(small_shape(), moe_send_buffer_mib=1)
    run_round(group, 0, batches_of(group, [4, 4]), exposes=True)
    before = allowed()
    group.ranks[0].send_buffer((1, 128), np.uint16)
    group.device.synchronize()
    assert allowed() > before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_few_tokens_beside_peers_with_few_or_many(lockstep, blocks, layout):
    number = LAYOUTS.index(layout)
    group = lockstep(
        small_shape(layout, ranks=3, hidden=640, max_tokens=40), in_flight=1 + number % 2, moe_send_buffer_mib=1
    )
    for step, sizes in enumerate([(1, 1, 1), (40, 0, 40), (0, 1, 2), (3, 0, 0), (40, 4, 1)]):
        exposes = (step + number // 2) % 2 == 1
        run_round(group, step % 3, batches_of(group, sizes), "bf16" if exposes else "fp8", exposes)


def test_a_group_with_two_warps_of_link_threads(lockstep, blocks):
    group = lockstep(small_shape(ranks=34, experts_per_rank=1, hidden=8, top_k=8, max_tokens=4), connect=False)
    del group.ranks[2:33]  # They never join, which saves time. Their experts are not picked.
    at_once(*(lambda rank=rank: rank.connect([0, 1, 33]) for rank in group.ranks))
    random = np.random.default_rng(0)
    for whole, tokens in enumerate((4, 1, 3)):
        batches = [reference.random_batch(group.shape, random, tokens) for _ in group.ranks]
        for batch in batches:
            batch.ids[...] = -1
            batch.ids[:, :3] = 0, 1, 33
        calls = list(zip(group.ranks, map(group.upload, batches), strict=True))
        arrivals = group.keep(with_one_whole(whole, calls, "dispatch"))
        calls = [(rank, (got.rows, got.handle)) for rank, got in zip(group.ranks, arrivals, strict=True)]
        for sums, batch in zip(group.keep(with_one_whole(whole, calls, "combine")), batches, strict=True):
            expected = reference.from_bf16(batch.x) * batch.weights[:, :3].sum(1, keepdims=True)
            np.testing.assert_allclose(reference.from_bf16(group.device.read(sums)), expected, rtol=0.01)


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_peer_that_sends_but_never_receives_is_dropped_and_can_return(lockstep, blocks, tokens):
    group = lockstep(small_shape())
    batches = batches_of(group, [tokens] * 2)
    (own, own_inputs), (peer, peer_inputs) = zip(group.ranks, map(group.upload, batches), strict=True)
    unreceived = group.keep([peer.send_dispatch(*peer_inputs) for _ in range(2)])
    group.keep([own.dispatch(*own_inputs) for _ in range(2)])
    own.set_timeout(0.05)
    alone = group.keep(own.dispatch(*own_inputs))  # Both of the peer's buffer slots are full.
    assert group.states(0) == ["ACTIVE", "TIMED_OUT"]
    assert group.device.read(alone.rank_counts).tolist() == [(batches[0].ids < 3).any(1).sum(), 0]
    own.set_timeout(PATIENCE)
    with raises("TIMEOUT", "rank 1"):
        own.check()
    group.receive(unreceived)
    at_once(own.connect, peer.connect)
    run_round(group, 0, batches)
