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


def latest_kernel():
    read = ctypes.CDLL("libcuda.so.1").fake_cuda_latest_kernel
    read.restype = ctypes.c_char_p
    return read().decode().removeprefix("tensorferry_")


@pytest.mark.parametrize(
    ("layout", "tokens", "exposes", "last_kernel"),
    [
        ("rank_major", 256, False, "rank_major"),
        ("rank_major", 256, True, "rank_major"),
        ("rank_major", 257, False, "receive"),
        ("rank_major", 257, True, "whole"),
        ("flat", 4, False, "whole"),
        ("flat", 5, False, "receive"),
        ("flat", 40, True, "whole"),
    ],
)
def test_few_tokens_or_exposed_rows_take_one_kernel(lockstep, layout, tokens, exposes, last_kernel):
    require_fake_driver()
    group = lockstep(small_shape(layout, ranks=1, hidden=8, max_tokens=257), moe_send_buffer_mib=1)
    (rank,), (x, *routes) = group.ranks, group.upload(batches_of(group, [tokens])[0])

    def to_send(rows):
        return rank.send_buffer(rows.shape, rows.dtype) if exposes else rows

    arrivals = group.keep(rank.dispatch(to_send(x), *routes))
    assert latest_kernel() == f"{last_kernel}_dispatch"
    group.keep(rank.combine(to_send(arrivals.rows), arrivals.handle))
    assert latest_kernel() == f"{last_kernel}_combine"
    group.device.synchronize()


@pytest.mark.parametrize(("ranks", "in_a_graph"), [(1, "whole"), (2, "receive")])
def test_in_a_graph_few_tokens_take_one_kernel_only_without_peers(lockstep, ranks, in_a_graph):
    require_fake_driver()
    group = lockstep(small_shape("flat", ranks=ranks), connect=False)
    rank, inputs = group.ranks[0], group.upload(batches_of(group, [4])[0])
    kernels = []

    def step():
        arrivals = group.keep(rank.dispatch(*inputs))
        kernels.append(latest_kernel())
        group.keep(rank.combine(arrivals.rows, arrivals.handle))
        kernels.append(latest_kernel())

    step()
    group.device.capture(step)
    assert kernels == ["whole_dispatch", "whole_combine", f"{in_a_graph}_dispatch", f"{in_a_graph}_combine"]
    group.device.synchronize()


@pytest.mark.parametrize(("tokens", "kind"), [(4, "whole"), (5, "receive")])
@pytest.mark.parametrize(
    ("dispatch_options", "has_bias", "prefixes"),
    [
        ({}, False, ["common_", "common_"]),
        ({"format": "fp8"}, False, ["common_", "common_"]),
        ({"format": "fp8_ue8m0"}, True, ["common_", ""]),
        ({"row_weights": True}, False, ["", "common_"]),
    ],
)
def test_the_common_case_has_kernels_of_its_own(lockstep, tokens, kind, dispatch_options, has_bias, prefixes):
    require_fake_driver()
    group = lockstep(small_shape(ranks=1, hidden=512))
    (rank,), (x, *routes) = group.ranks, group.upload(batches_of(group, [tokens])[0])
    arrivals = group.keep(rank.dispatch(x, *routes, **dispatch_options))
    assert latest_kernel() == f"{prefixes[0]}{kind}_dispatch"
    (results,) = group.upload([np.zeros(arrivals.rows.shape, np.uint16)])
    group.keep(rank.combine(results, arrivals.handle, bias=x if has_bias else None))
    assert latest_kernel() == f"{prefixes[1]}{kind}_combine"
    group.device.synchronize()


@pytest.mark.parametrize("seed", range(12))
def test_rank_major_calls_of_random_shapes(lockstep, blocks, seed):
    random = np.random.default_rng(seed)
    ranks, top_k = int(random.integers(1, 6)), int(random.choice([1, 2, 3, 8, 9, 32]))
    sizes = {"experts_per_rank": int(random.integers(32, 70)), "hidden": int(random.choice([8, 1032]))}
    shape = small_shape("rank_major", ranks=ranks, top_k=top_k, max_tokens=64 if top_k > 8 else 130, **sizes)
    group = lockstep(shape, in_flight=1 + seed % 2, sm_budget=int(random.integers(1, 9)), moe_send_buffer_mib=2)
    for exposes in (False, True):
        batches, whole = group.new_batches(batch_sizes=(0, 1, 33, shape.max_tokens), ragged=True), seed % ranks
        if not exposes and seed % 3 == 0:
            batches[whole] = reference.Batch(*(each[: 1 + seed % 4] for each in batches[whole]))
        run_round(group, whole, batches, exposes=exposes)


@pytest.mark.parametrize("exposes", [False, True])
def test_a_rank_major_dispatch_carries_scales(lockstep, exposes):
    group = lockstep(small_shape("rank_major", hidden=1152), moe_send_buffer_mib=1)
    batches, sent = batches_of(group, [9, 3]), []
    for rank, batch, call in zip(group.ranks, batches, ("send_dispatch", "dispatch"), strict=True):
        payload = group.upload(reference.quantize(batch.x, "fp8"))
        if exposes:
            forms = [(each.shape, each.dtype) for each in payload]
            payload, values = rank.send_buffer(*forms[0], scales=forms[1]), payload
            for array, own in zip(payload, values, strict=True):
                group.device.copy(array, own)
        sent.append(getattr(rank, call)(payload[0], *group.upload(batch[1:]), format="fp8", scales=payload[1]))
    group.check_arrivals(group.keep([sent[0].receive(), sent[1]]), batches, "fp8")


def test_a_rank_major_dispatch_may_overwrite_its_ids_and_weights(lockstep, blocks):
    group = lockstep(small_shape("rank_major", ranks=1))
    (rank,), (batch,) = group.ranks, batches_of(group, [4])
    batch.ids[0] = -1  # So the others move up a row.
    x, ids, weights = group.upload([batch.x, batch.ids.astype(np.int32), batch.weights])
    out = group.keep(rank.dispatch(x, ids, weights))
    group.device.copy(out.ids[0, :4], ids)
    group.device.copy(out.weights[0, :4], weights)
    group.check_arrivals([group.keep(rank.dispatch(x, out.ids[0, :4], out.weights[0, :4], out=out))], [batch])
    if isinstance(group.device, Emulated):
        assert latest_kernel() == "whole_dispatch"


def capture_two_exposing_dispatches(group, batch):
    """For rank 0. The graph ends by overwriting the rows of the first."""
    rank, (x, *routes), (zeros,) = group.ranks[0], group.upload(batch), group.upload([np.zeros_like(batch.x)])

    def work():
        for _ in range(2):
            group.device.copy(exposed := rank.send_buffer(x.shape, x.dtype), x)
            group.keep(rank.dispatch(exposed, *routes))
        group.device.copy(rank.send_buffer(x.shape, x.dtype), zeros)

    return group.device.capture(work)


def test_in_a_graph_only_the_first_send_buffer_takes_a_kernel(lockstep):
    require_fake_driver()
    group = lockstep(small_shape("rank_major", ranks=1), moe_send_buffer_mib=1)
    (rank,), (x, *routes) = group.ranks, group.upload(batches_of(group, [9])[0])
    kernels = []

    def step():
        exposed = rank.send_buffer(x.shape, x.dtype)
        kernels.append(latest_kernel())
        group.keep(rank.dispatch(exposed, *routes))

    for _ in range(2):  # What an earlier graph reclaimed says nothing, since graphs run in any order.
        group.device.capture(lambda: (step(), step()))
    step()
    step()
    assert kernels == ["reclaim", "rank_major_dispatch"] * 2 + ["reclaim"] * 2
    group.device.synchronize()


@pytest.mark.parametrize("layout", ["rank_major", "flat"])
def test_a_graph_waits_for_a_reader_before_it_reuses_a_send_buffer(lockstep, blocks, layout):
    group = lockstep(small_shape(layout), moe_send_buffer_mib=1)
    batches, (owner, reader) = batches_of(group, [9, 9]), group.ranks
    replay = capture_two_exposing_dispatches(group, batches[0])
    unreceived = group.keep([reader.send_dispatch(*group.upload(batches[1])) for _ in range(2)])
    owner.set_timeout(0.05)
    replay()
    assert group.states(0) == ["ACTIVE", "TIMED_OUT"]
    group.receive(unreceived)
    group.device.synchronize()
    with raises("PEER_LOST", "while it read that rank's send buffer"):
        reader.check()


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


@pytest.mark.parametrize(("layout", "last"), [("expert_major", 33), ("rank_major", 31), ("rank_major", 32)])
def test_groups_around_one_warp_of_link_threads(lockstep, blocks, layout, last):
    shape = small_shape(layout, ranks=last + 1, experts_per_rank=1, hidden=8, top_k=8, max_tokens=4)
    group = lockstep(shape, connect=False, members=[0, 1, last])  # The other ranks' experts are not picked.
    at_once(*(lambda rank=rank: rank.connect([0, 1, last]) for rank in group.ranks))
    random = np.random.default_rng(0)
    for whole, tokens in enumerate((4, 1, 3)):
        batches = [reference.random_batch(group.shape, random, tokens) for _ in group.ranks]
        for batch in batches:
            batch.ids[...] = -1
            batch.ids[:, :3] = 0, 1, last
        calls = list(zip(group.ranks, map(group.upload, batches), strict=True))
        arrivals = group.keep(with_one_whole(whole, calls, "dispatch"))
        calls = [(rank, (got.rows, got.handle)) for rank, got in zip(group.ranks, arrivals, strict=True)]
        for sums, batch in zip(group.keep(with_one_whole(whole, calls, "combine")), batches, strict=True):
            factors = batch.weights[:, :3].sum(1, keepdims=True) if layout == "expert_major" else 3
            expected = reference.from_bf16(batch.x) * factors
            np.testing.assert_allclose(reference.from_bf16(group.device.read(sums)), expected, rtol=0.01)


@pytest.mark.parametrize("layout", ["expert_major", "rank_major"])
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_peer_that_sends_but_never_receives_is_dropped_and_can_return(lockstep, blocks, tokens, layout):
    group = lockstep(small_shape(layout))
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
