"""Network links on a real GPU, whose copy engines stand in for the NIC. scripts/gpu_check.sh installs that plugin."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from device_links import BLOCK, FAILED, LENGTH, OK, WARP, Kind, Side, Step, initial_bytes
from moe_harness import LAYOUTS, at_once, new_group, small_shape, using_device
from moe_histories import run_random_history
from tensorferry.testing.moe.workload import Workload

pytestmark = pytest.mark.skipif("TEST_COPY_ENGINE_NIC" not in os.environ, reason="needs a GPU and copy_engine_nic")


@pytest.fixture
def device(cleanup, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_PATHS", "ucx")
    return cleanup.enter_context(using_device("gpu"))


@pytest.fixture
def sides(cleanup, device):
    near, far = both = Side("near", "vram", 1), Side("far", "vram", 2)
    for side, other in (both, reversed(both)):
        cleanup.callback(side.close)
        side.open([side.meet(*other.introduction())])
        assert side.run(Step(Kind.POINTER)) == [0]  # The window is not mapped.
    return near, far


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_histories(cleanup, device, layout):
    workload = Workload(small_shape(layout, ranks=4, hidden=1024), "fp8", (0, 3, 9), ragged=True)
    group = new_group(cleanup, device, workload, [0, 1, 2], link="network")
    run_random_history(group, np.random.default_rng(LAYOUTS.index(layout)))
    group.run_together(group.new_rounds(3, style="graph"))


def test_mapped_and_network_peers_in_one_group(lockstep):
    group = lockstep(small_shape(ranks=3, hidden=1024), connect=False)
    group.ranks[2] = group.new_rank(2, link="network")
    at_once(*(rank.connect for rank in group.ranks))
    assert [report.link for report in group.ranks[0].ranks()] == [None, "mapped", "network"]
    for _ in range(20):  # Enough for the sequence numbers to wrap.
        group.run_rounds()


def test_a_peers_kernel_sees_each_put_before_its_signal(sides):
    """The far kernel sends each block straight back. The last signals go round the doorbell's queue twice."""
    near, far = sides
    size, count, echoes = 8192, 100, LENGTH // 2
    here, there = [], []
    for number in range(1, count + 1):
        at, signal, wait = number * size, Step(Kind.SIGNAL, operand=number), Step(Kind.WAIT, operand=number)
        here += [Step(Kind.PUT, WARP, 0, at, at, size), signal, wait]
        there += [wait, Step(Kind.PUT, BLOCK, 0, echoes + at, at, size), signal]
    here.append(Step(Kind.SIGNAL, offset=8, operand=1, repeats=10_000))
    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(side.run, *steps, Step(Kind.FLUSH)) for side, steps in ((far, there), (near, here))]
    assert [run.result()[-1] for run in runs] == [OK, OK]
    np.testing.assert_array_equal(
        near.contents()[echoes + size :][: count * size], initial_bytes(1)[size:][: count * size]
    )


def test_deregistration_stops_a_writer(sides):
    near, far = sides
    far.release()
    far.deregister()
    assert near.run(Step(Kind.PUT, length=LENGTH), Step(Kind.FLUSH))[1] == FAILED
    np.testing.assert_array_equal(far.contents(), initial_bytes(2))
