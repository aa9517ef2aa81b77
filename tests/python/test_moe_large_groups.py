"""Groups with more ranks than a link warp has lanes, and the wait kernel that they share with slow links."""

import os
import resource

import numpy as np
import pytest

from buffers import require_fake_driver
from harness import eventually
from moe_harness import LAYOUTS, PATIENCE, Emulated, Lockstep, at_once, fake_count, new_group, small_shape, using_device
from moe_histories import kill
from moe_processes import ones, states, tiny_shape
from shortages import limited
from tensorferry import moe
from tensorferry.testing.moe import reference
from tensorferry.testing.moe.workload import MOMENTS, Fault, Workload
from tensorferry.testing.worker import Worker

CONNECTED_RANKS = int(os.environ.get("MOE_TEST_RANKS", "72"))
DESCRIPTORS = 16384
LINKS_OF_PROCESS = 2048  # Each takes up to five descriptors.

needs_descriptors = pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[1] < DESCRIPTORS, reason=f"needs {DESCRIPTORS} descriptors"
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_highest_ranks_and_experts_through_a_death(cleanup, device, layout):
    members = (0, 31, 64, 255)
    shape = small_shape(layout, ranks=256, experts_per_rank=32, hidden=8, top_k=5, max_tokens=4)
    group = new_group(cleanup, device, Workload(shape, repeats=True, exposes=layout == "flat"), members)
    group.run_together([*group.new_rounds(2, hosts=members), *group.new_rounds(1)])
    kill(group, 64, "before combine")
    group.run_together(group.new_rounds(1, hosts=members))


class SomeRanks:
    def __init__(self, ranks, shape, store):
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
        options = {"store": store, "device": "cpu", "timeout": PATIENCE, "copy_threads": 1}
        self.ranks = [moe.Exchange(rank, shape, **options) for rank in ranks]

    def connect(self):
        at_once(*(rank.connect for rank in self.ranks))
        return {state for rank in self.ranks for state in states(rank)}

    def exchange_with_all(self):
        """Each rank sends each other a token that names them both, and gets it back."""
        count, sent = self.ranks[0].shape.ranks, []
        for rank in self.ranks:
            x, ids, weights = ones(rank, range(count))
            x[:, :2] = reference.to_bf16(np.stack([np.full(count, rank.rank), np.arange(count)], 1).astype(np.float32))
            sent.append((x, rank.send_dispatch(x, ids, weights)))
        returned = []
        for rank, (_, pending) in zip(self.ranks, sent, strict=True):
            got = pending.receive()
            assert reference.from_bf16(got.rows[:count, :2]).tolist() == [
                [source, rank.rank] for source in range(count)
            ]
            returned.append(rank.send_combine(got.rows, got.handle))
        return all((pending.receive() == x).all() for (x, _), pending in zip(sent, returned, strict=True))


@needs_descriptors
def test_all_ranks_of_a_large_group_connect_and_exchange(cleanup):
    count = CONNECTED_RANKS
    shape = tiny_shape(count, layout="flat", hidden=8, max_tokens=count)
    store, each = cleanup.enter_context(moe.StoreServer()), LINKS_OF_PROCESS // count
    shares = (range(first, min(first + each, count)) for first in range(0, count, each))
    workers = [cleanup.enter_context(Worker(SomeRanks, share, shape, store.address)) for share in shares]
    for method, wanted in (("connect", {"ACTIVE"}), ("exchange_with_all", True)):
        for worker in workers:
            worker.begin(method)
        assert [worker.result() for worker in workers] == [wanted] * len(workers)


@needs_descriptors
def test_72_connected_ranks_on_a_gpu(cleanup):
    device = cleanup.enter_context(using_device("gpu"))
    if device is Emulated:
        pytest.skip("too large for the fake driver")
    cleanup.enter_context(limited(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    sizes = {"ranks": 72, "experts_per_rank": 4, "hidden": 128, "top_k": 8}
    group = Lockstep(cleanup, device(), small_shape(**sizes), sm_budget=0, message_bytes=16384)
    for layout in LAYOUTS:
        group.shape = small_shape(layout, **sizes)
        group.run_rounds(group.new_batches(ragged=True), shape=group.shape)


@pytest.mark.parametrize(
    ("ranks", "members", "link", "kernels"),
    [(32, 2, "mapped", 2), (33, 2, "mapped", 4), (2, 2, "proxy", 4), (5, 5, "proxy", 4), (6, 6, "proxy", 5)],
)
def test_wait_kernels_and_staging_come_with_large_groups_and_slow_links(cleanup, ranks, members, link, kernels):
    require_fake_driver()
    device = cleanup.enter_context(using_device("gpu"))()
    group = Lockstep(cleanup, device, small_shape(ranks=ranks), connect=False, members=range(members), link=link)
    at_once(*(lambda rank=rank: rank.connect(range(members)) for rank in group.ranks))
    before = fake_count("launches")
    group.dispatch(group.new_batches())
    assert fake_count("launches") - before == kernels * members


@pytest.mark.parametrize("layout", LAYOUTS)
def test_staged_messages_on_one_stream(lockstep, layout):
    lockstep(small_shape(layout, ranks=6, hidden=1024), link="proxy").run_rounds()


def test_a_wait_kernel_stages_what_has_come_and_lets_no_kernel_start_until_the_rest_has(cleanup):
    require_fake_driver()
    device = cleanup.enter_context(using_device("gpu"))
    group = Lockstep(cleanup, device(), small_shape(ranks=6), connect=False, link="proxy")
    late_device = device()
    group.ranks[5] = group.new_rank(5, link="proxy", stream=late_device.stream)
    at_once(*(rank.connect for rank in group.ranks))
    batches = group.new_batches()
    inputs = [group.upload(batch) for batch in batches]
    sent = [rank.send_dispatch(*own) for rank, own in zip(group.ranks[:5], inputs, strict=False)]
    group.device.synchronize()
    loads, early_starts = fake_count("vector_loads"), fake_count("early_starts_allowed")
    arrivals = group.receive(sent)
    eventually(lambda: fake_count("vector_loads") > loads)
    assert fake_count("early_starts_allowed") == early_starts
    arrivals.append(group.keep(group.ranks[5].send_dispatch(*inputs[5])).receive())
    late_device.synchronize()
    group.check_arrivals(arrivals, batches)


def test_a_send_phase_does_not_wait_for_a_credit_that_came_with_the_last_flag(cleanup):
    require_fake_driver()
    group = Lockstep(cleanup, cleanup.enter_context(using_device("gpu"))(), small_shape())
    batches = group.new_batches()
    group.run_rounds(batches)
    before = fake_count("swaps")  # Each wait ends in one.
    sent = group.send_dispatch(batches)
    group.device.synchronize()
    assert fake_count("swaps") == before
    group.finish(group.receive(sent), batches)
    assert fake_count("swaps") > before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_proxys_messages_are_staged_while_a_late_rank_is_waited_for(cleanup, layout):
    device = cleanup.enter_context(using_device("gpu"))
    shape = small_shape(layout, ranks=6, experts_per_rank=2, hidden=4096, top_k=4, max_tokens=8)
    workload = Workload(shape, repeats=True, signalled=layout == "expert_major")
    group = new_group(cleanup, device, workload, link="proxy")
    # The graphs were captured before the ranks connected, so they stage nothing.
    rounds = [*group.new_rounds(2, style="whole"), *group.new_rounds(1)]
    group.run_together(rounds, {3: [Fault(rounds[1].seed, moment, 0.2) for moment in MOMENTS[::2]]})
    kill(group, 5, "in combine")
