"""Ranks that run at the same time, with graphs. On the CPU a "graph" makes the same calls again."""

import functools
import threading

import numpy as np
import pytest

from harness import raises
from moe_harness import FORMATS, LAYOUTS, PATIENCE, Emulated, at_once, new_group, small_shape
from tensorferry import moe
from tensorferry.testing.moe.devices import Cpu
from tensorferry.testing.moe.reference import random_batch
from tensorferry.testing.moe.workload import MOMENTS, Fault, Workload

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
both_links = pytest.mark.parametrize("link", ["mapped", "proxy"])


@both_links
@every_layout
def test_a_graph_with_only_a_dispatch_follows_the_routing(cleanup, device, layout, link):
    group = new_group(cleanup, device, Workload(small_shape(layout, top_k=1, max_tokens=16)), link=link)
    rounds = [round_ for n in range(6) for round_ in group.new_rounds(1, hosts=(n % 2,), combines=False, style="graph")]
    for late in (0, 1):
        group.run_together(rounds, {late: [Fault(round_.seed, "before dispatch", 0.02) for round_ in rounds]})


@both_links
@every_layout
def test_graphs_of_several_sizes_among_eager_calls_and_delays(cleanup, device, layout, link):
    workload = Workload(small_shape(layout, ranks=3), FORMATS[LAYOUTS.index(layout)], (0, 1, 2, 4, 8), ragged=True)
    group = new_group(cleanup, device, workload, link=link)
    random = np.random.default_rng(1)
    rounds = [round_ for _ in range(24) for round_ in group.new_rounds(1, combines=bool(random.integers(3)))]
    delays = {
        rank: [Fault(round_.seed, random.choice(MOMENTS), 0.01) for round_ in rounds if random.random() < 0.2]
        for rank in group.members
    }
    group.run_together(rounds, delays)


@every_layout
def test_a_real_decode_step(cleanup, device, layout):
    if device is Emulated:
        pytest.skip("too large for the fake driver")
    sizes = {"ranks": 4, "experts_per_rank": 4, "hidden": 7168, "top_k": 8, "max_tokens": 32 if device is Cpu else 128}
    group = new_group(cleanup, device, Workload(small_shape(layout, **sizes), "fp8"), sm_budget=32)
    group.run_together([*group.new_rounds(1, style="graph"), *group.new_rounds(1)])


@pytest.mark.parametrize("in_flight", [1, 2])
@every_layout
def test_a_long_run_in_which_the_host_never_waits(cleanup, device, layout, in_flight):
    """Each step's sums are the next one's tokens, so any error lasts. On a GPU each half overlaps the one before."""
    shape = small_shape(layout, ranks=3, hidden=512, top_k=2, max_tokens=24)
    store = cleanup.enter_context(moe.StoreServer())
    steps, replays = 5, {Cpu: 41, Emulated: 1}.get(device, 1251)
    negates = layout in ("expert_major", "packed")
    all_connected = threading.Barrier(3)

    def run(rank):
        own, random = device(), np.random.default_rng(rank)
        options = {"store": store, "device": own.name, "stream": own.stream, "in_flight": in_flight}
        exchange = cleanup.enter_context(moe.Exchange(rank, shape, sm_budget=2 if replays == 1 else 12, **options))
        starts = [random_batch(shape, random, 24).x for _ in range(2)]
        chains, weights = [own.upload(x) for x in starts], own.upload(np.full((24, 2), -0.5, np.float32))
        picks = random.integers(0, 9, (steps, 2, 24, 2))
        routes = [[own.upload(ids if negates else ids[:, :1] // 3 * 3 + ids % 3) for ids in both] for both in picks]
        kept = []

        def work():
            kept.clear()
            for both in routes:
                if in_flight == 1 or rank == 0:
                    got = [exchange.dispatch(x, ids, weights) for x, ids in zip(chains, both, strict=True)]
                    for x, arrivals in zip(chains, got, strict=True):
                        exchange.combine(arrivals.rows, arrivals.handle, out=x)
                else:
                    got = [exchange.send_dispatch(x, ids, weights).output for x, ids in zip(chains, both, strict=True)]
                    exchange.receive_all()
                    for x, arrivals in zip(chains, got, strict=True):
                        exchange.send_combine(arrivals.rows, arrivals.handle, out=x)
                    exchange.receive_all()
                kept.append(got)

        graph = own.capture(work)
        exchange.connect()
        # A thread that has filled the GPU's launch queue can hold up the driver calls of another's connect.
        all_connected.wait(PATIENCE)
        for _ in range(replays):
            graph()
        for x, start in zip(chains, starts, strict=True):
            np.testing.assert_array_equal(own.read(x), start ^ 0x8000 if negates else start)
        exchange.check()
        return graph  # Freeing it could wait for the other ranks.

    at_once(*(functools.partial(run, rank) for rank in range(3)))


def test_a_graph_of_three_operations(lockstep):
    group = lockstep(small_shape())
    inputs = [group.upload(batch) for batch in group.new_batches()]
    latest = {}

    def dispatch():
        return group.receive([rank.send_dispatch(*own) for rank, own in zip(group.ranks, inputs, strict=True)])

    def three():
        first, latest["arrivals"] = group.keep(dispatch()), group.keep(dispatch())
        latest["sums"] = group.receive(group.send_combine([got.rows for got in first], first))

    graph = group.device.capture(three)
    for replay in range(7):
        batches = [batch._replace(weights=np.float32([[0.25, 0.25, 0.5]] * 9)) for batch in group.new_batches()]
        for arrays, batch in zip(inputs, batches, strict=True):
            for array, values in zip(arrays, batch, strict=True):
                group.device.write(array, values)
        graph()
        group.check_arrivals(latest["arrivals"], batches)
        for sums, batch in zip(latest["sums"], batches, strict=True):
            np.testing.assert_array_equal(group.device.read(sums), batch.x)
        if replay % 3 == 0:
            group.dispatch(batches)


@pytest.mark.parametrize("in_flight", [1, 2])
def test_replaying_sends_without_their_receives_is_reported(lockstep, in_flight):
    group = lockstep(small_shape(), in_flight=in_flight)
    if group.device.name == "cpu":
        pytest.skip("the CPU refuses the call itself")
    inputs, sent = group.upload(group.new_batches()[0]), []
    send = group.device.capture(lambda: sent.append(group.ranks[0].send_dispatch(*inputs)))
    receive = group.device.capture(sent[0].receive)
    for _ in range(4):
        send()
    receive()
    assert group.states(0) == ["ACTIVE", "MISMATCHED"]
    for _ in range(2):
        group.keep(group.ranks[0].dispatch(*inputs))
    group.device.synchronize()
    with raises("BUSY|INVALID_ARGUMENT", "too many exchanges"):
        group.ranks[0].check()
    at_once(*(rank.connect for rank in group.ranks))
    group.run_rounds()


def test_a_graph_may_mask_and_unmask_between_its_dispatches(lockstep):
    """On a GPU each dispatch starts early, so it must see what the command before it wrote."""
    group = lockstep(small_shape(max_tokens=128), sm_budget=8)
    batches = group.new_batches()
    inputs = [group.upload(batch) for batch in batches]
    alone, together = group.dispatch(batches), group.dispatch(batches)

    def work():
        for change, outputs in ((moe.Exchange.mask, alone), (moe.Exchange.unmask, together)):
            sent = []
            for rank, own, out in zip(group.ranks, inputs, outputs, strict=True):
                change(rank, 1 - rank.rank)
                sent.append(rank.send_dispatch(*own, out=out))
            group.keep(group.receive(sent))

    replay = group.device.capture(work)
    for _ in range(3 if isinstance(group.device, Emulated) else 200):
        replay()
    group.check_arrivals(together, batches)
    assert [group.device.read(got.rank_counts)[1 - rank] for rank, got in enumerate(alone)] == [0, 0]
    group.run_rounds()


def test_membership_calls_that_wait_refuse_a_capture(lockstep):
    group = lockstep(small_shape())
    if group.device.name == "cpu":
        pytest.skip("the CPU has no graphs")

    def work():
        group.ranks[0].mask(1)
        for call in (group.ranks[0].connect, group.ranks[0].disconnect):
            with raises("INVALID_ARGUMENT", "cannot be captured"):
                call(1)

    graph = group.device.capture(work)
    assert group.ranks[0].ranks()[1].state is moe.RankState.ACTIVE
    graph()
    assert group.states(0) == ["ACTIVE", "MASKED"]
