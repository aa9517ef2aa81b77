"""A combine's kernels prefetch some rows into L2. Only the fake driver can count them."""

import numpy as np
import pytest

from buffers import require_fake_driver
from moe_harness import fake_count, small_shape
from tensorferry.testing.moe import reference

pytestmark = pytest.mark.parametrize("device", ["gpu"], indirect=True)


def prefetches_of(group, call):
    """Gives the call's result, and how many rows its kernels prefetched."""
    group.device.synchronize()
    before = fake_count("row_prefetches")
    result = group.keep(call())
    group.device.synchronize()
    return result, fake_count("row_prefetches") - before


@pytest.mark.parametrize(
    ("layout", "rows_stay", "own_rows"),
    [("expert_major", True, 2), ("rank_major", True, 3), ("flat", True, 0), ("expert_major", False, 0)],
)
def test_a_combine_prefetches_its_first_returns_and_its_own_results(lockstep, layout, rows_stay, own_rows):
    """In the expert-major layout, the own results are those of the block's first token."""
    require_fake_driver()
    group = lockstep(small_shape(layout), sm_budget=1)
    batches = [reference.random_batch(group.shape, np.random.default_rng(rank), 9) for rank in range(2)]
    batches[0].ids[:], batches[1].ids[:] = (3, 4, 5), (0, 1, 2)  # The other rank's experts.
    batches[0].ids[:3, :2] = 0, 2
    arrivals = group.dispatch(batches)
    (own, peer), (results, peer_results) = group.ranks, group.check_arrivals(arrivals, batches)

    sent, in_send = prefetches_of(group, lambda: own.send_combine(results, arrivals[0].handle, rows_stay=rows_stay))
    peer_sent = group.keep(peer.send_combine(peer_results, arrivals[1].handle))
    sums, in_receive = prefetches_of(group, sent.receive)
    assert (in_send, in_receive) == (4, own_rows)
    group.check_sums([sums, group.keep(peer_sent.receive())], batches)
