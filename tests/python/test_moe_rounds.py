"""Calls that stream their tokens through buffers for a few of them."""

import dataclasses
import signal
import threading

import numpy as np
import pytest

from buffers import MIB
from harness import raises
from moe_harness import Lockstep, at_once, new_group, small_shape
from moe_histories import SEEDS, run_random_history
from moe_processes import ONE, Ranks, both_links, ones, states, tiny_shape
from tensorferry import moe
from tensorferry.testing.moe import checks, reference
from tensorferry.testing.moe.devices import Cpu
from tensorferry.testing.moe.workload import Workload


def streaming(**changes):
    return small_shape("flat", **{"max_tokens": 23, "tokens_per_round": 5} | changes)


@both_links
@pytest.mark.parametrize("seed", SEEDS)
def test_random_histories(cleanup, device, link, seed):
    in_flight = 1 + (seed + len(link)) % 2
    workload = Workload(
        streaming(ranks=4, max_tokens=11, tokens_per_round=4), "fp8", (0, 8, 11), ragged=True, repeats=True
    )
    group = new_group(cleanup, device, workload, [0, 1, 2], link=link, in_flight=in_flight)
    run_random_history(group, np.random.default_rng(seed))
    group.run_together(group.new_rounds(2, style="graph"))


def in_threads(cleanup, device, shape, work, **options):
    """Calls `work(exchange, device)` for each rank, with a stream each. A call with rounds cannot go in lockstep."""
    store, all_connected = cleanup.enter_context(moe.StoreServer()), threading.Barrier(shape.ranks)

    def run(rank):
        own = device()
        usual = {"store": store, "device": own.name, "stream": own.stream, "sm_budget": 3, "log": "error"}
        exchange = cleanup.enter_context(moe.Exchange(rank, shape, **usual | options))
        exchange.connect()
        all_connected.wait()
        return work(exchange, own)

    return at_once(*(lambda rank=rank: run(rank) for rank in range(shape.ranks)))


def batches_of(shape, sizes):
    return {rank: reference.random_batch(shape, np.random.default_rng(rank), size) for rank, size in enumerate(sizes)}


@pytest.mark.parametrize("sizes", [(23, 0, 10), (23,)], ids=["three_ranks", "one_stream"])
def test_an_exact_output_with_biases_and_carried_weights(cleanup, device, sizes):
    shape = streaming(ranks=len(sizes))
    batches = batches_of(shape, sizes)

    def work(exchange, own):
        batch, delivery = batches[exchange.rank], reference.Delivery(shape, exchange.rank, batches)
        inputs = [own.upload(each) for each in batch]
        rows = "exact" if own.stream is None or own.name == "cuda" else len(delivery.places)
        got = exchange.dispatch(*inputs, rows=rows)
        assert len(got.rows) == len(delivery.places)
        checks.check_arrivals(own, got, delivery, "bf16")
        zeros = own.upload(np.zeros_like(delivery.x))
        sums, carried = exchange.combine(zeros, got.handle, bias=inputs[0], carry_weights=got.weights)
        np.testing.assert_array_equal(own.read(sums), batch.x)
        np.testing.assert_array_equal(own.read(carried), batch.weights)
        exchange.check()

    in_threads(cleanup, device, shape, work)


def test_an_output_that_is_too_small_gets_no_round_and_both_sides_are_told(cleanup, device):
    shape = streaming(experts_per_rank=1, top_k=1)

    def work(exchange, own):
        inputs = [own.upload(each) for each in ones(exchange, [0] * 12)]
        for rows, is_enough in ((23, False), (24, True)):
            got = exchange.dispatch(*inputs, rows=rows)
            sums = own.read(exchange.combine(got.rows, got.handle))
            assert (own.read(got.ids) == (0 if is_enough and exchange.rank == 0 else -1)).all()
            assert (sums == (ONE if is_enough else 0)).all()
            if not is_enough:
                with raises("LIMIT_EXCEEDED", "no room for this rank's tokens"):
                    exchange.check()
        exchange.check()

    in_threads(cleanup, device, shape, work)


def test_more_tokens_than_one_round_could_ever_have(cleanup):
    tokens, shape = 70_000, tiny_shape(2, layout="flat", hidden=8, max_tokens=70_000, tokens_per_round=4096)

    def work(exchange, _):
        x, ids, weights = ones(exchange, np.arange(tokens) % 2)
        x[:, 0] = np.arange(tokens) % 0x7000
        got = exchange.dispatch(x, ids, weights, rows="exact")
        assert got.source_tokens.tolist() == 2 * list(range(exchange.rank, tokens, 2))
        assert (exchange.combine(got.rows, got.handle) == x).all()

    in_threads(cleanup, Cpu, shape, work)


def test_the_buffers_are_those_of_one_round():
    prefill = moe.Shape(ranks=64, experts_per_rank=4, hidden=7168, top_k=8, max_tokens=8192, layout="flat")
    assert prefill.buffer_bytes() > 14_000 * MIB
    for tokens in (8192, 1 << 22):
        assert dataclasses.replace(prefill, max_tokens=tokens, tokens_per_round=256).buffer_bytes() == 512 * MIB


def test_ranks_that_expect_different_numbers_of_rounds_notice_at_once(cleanup):
    def work(exchange, _):
        shape = dataclasses.replace(exchange.shape, max_tokens=10 + 5 * exchange.rank)
        exchange.dispatch(*ones(exchange, [0, 1]), shape=shape)
        return states(exchange)[1 - exchange.rank]

    assert in_threads(cleanup, Cpu, streaming(experts_per_rank=1, top_k=1), work) == ["MISMATCHED"] * 2


def interrupted_dispatch(cleanup):
    """Rank 0 has sent the totals and one round, and rank 1 nothing."""
    ranks = Ranks(cleanup, streaming(experts_per_rank=1, top_k=1))
    first, second = ranks.here(0), ranks.here(1)
    at_once(first.connect, second.connect)
    cleanup.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
    inputs = ones(first, [1] * 20)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
        first.dispatch(*inputs)
    return first, second


def test_an_interrupted_call_goes_on_where_it_stopped(cleanup):
    first, second = interrupted_dispatch(cleanup)
    with raises("BUSY", "until all earlier operations have been received"):
        first.dispatch(*ones(first, [0]))
    (own,), other = at_once(first.receive_all, lambda: second.dispatch(*ones(second, [0] * 7)))
    assert (own.rank_counts.tolist(), other.rank_counts.tolist()) == ([0, 7], [20, 0])
    assert (other.rows[:20] == ONE).all()


def test_rows_that_a_lost_rank_had_announced_name_no_expert(cleanup):
    first, second = interrupted_dispatch(cleanup)
    first.close()
    got = second.dispatch(*ones(second, [1] * 3))
    assert got.ids[:23, 0].tolist() == [-1] * 20 + [0] * 3
    with raises("PEER_LOST", "rank 0 is masked"):
        second.check()


def test_bad_input_sends_nothing(cleanup):
    shape = streaming(ranks=1, experts_per_rank=1, top_k=1)
    (exchange,) = Lockstep(cleanup, Cpu(), shape, moe_send_buffer_mib=1).ranks
    x, ids, weights = ones(exchange, [0] * 23)
    got = exchange.dispatch(x, ids, weights)
    for call, cause in [
        (lambda: dataclasses.replace(shape, layout="rank_major"), "only the flat layout has rounds"),
        (lambda: dataclasses.replace(shape, max_tokens=(1 << 22) + 1), "the limit is 4194304"),
        (lambda: dataclasses.replace(shape, tokens_per_round=65537), "tokens_per_round is 65537"),
        (lambda: exchange.send_dispatch(x, ids, weights, rows_stay=True), "send_dispatch takes no shape with several"),
        (lambda: exchange.send_dispatch(x, got.handle), "takes no shape with several rounds"),
        (lambda: exchange.send_combine(got.rows, got.handle), "send_combine takes no shape with several rounds"),
        (lambda: exchange.dispatch(got.rows, ids, weights, out=got), "cannot overwrite the input"),
        (lambda: exchange.combine(got.rows, got.handle, out=got.rows), "cannot overwrite the input"),
        (lambda: exchange.dispatch(exchange.send_buffer(x.shape, x.dtype), ids), "takes no send buffer"),
    ]:
        with raises("INVALID_ARGUMENT|LIMIT_EXCEEDED", cause):
            call()
    assert (exchange.combine(got.rows, got.handle) == x).all()
