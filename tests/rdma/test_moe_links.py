"""MoE ranks on hosts of their own, whose network links run over Soft-RoCE."""

import pytest

from harness import raises
from moe_harness import small_shape
from rdma_hosts import variables_at, worker_on_own_host
from soft_roce import FAR, NEAR, RAIL, operations_on
from tensorferry.testing.moe.devices import Cpu
from tensorferry.testing.moe.group import Group
from tensorferry.testing.moe.workload import CheckedRank, Fault, Workload

PATIENCE = 300  # An emulated CPU is slow.
HIDDEN = 1024


def start_rank(workload, rank, device, options):
    end = (NEAR, FAR)[rank]
    options = options | {"bind": RAIL.address(end)}
    return worker_on_own_host(CheckedRank, workload, rank, device, options, environment=variables_at(end))


@pytest.fixture
def group():
    with Group(Workload(small_shape(hidden=HIDDEN)), Cpu, start_rank, timeout=PATIENCE, strict=True) as made:
        made.admit([0, 1])
        yield made


@pytest.mark.short
def test_messages_are_rdma_writes_through_a_kill_and_a_rejoin(group):
    assert group.ask_all("ranks")[0][1].link == "network"
    with operations_on(RAIL, FAR) as arrived:
        group.run_together(group.new_rounds(3))
    assert sum(length > 2 * HIDDEN for length in arrived.writes) == 6, arrived  # One for each dispatch and combine.
    assert arrived.reads == []

    for victim in (1, 0):
        rounds = group.new_rounds(2)
        group.run_together(rounds, {victim: [Fault(rounds[1].seed, "in dispatch")]})
        with raises("PEER_LOST", f"rank {victim} is masked"):
            group.ask_all("check")
        group.admit([victim])
        group.run_together(group.new_rounds(3))


def test_a_cut_rail_masks_the_peer_and_connect_brings_it_back(group):
    group.run_together(group.new_rounds(1))
    group.ask_all("set_timeout", 2)
    with RAIL.cut():
        assert group.run_rounds(group.new_rounds(1)) == {0: [0], 1: [1]}
    group.ask_all("set_timeout", PATIENCE)
    group.connect([0, 1])
    assert group.ask_all("ranks")[0][1].link == "network"
    group.run_together(group.new_rounds(3))
