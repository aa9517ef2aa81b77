"""MoE ranks on network links: over the fake fabric, which tears, reorders and holds back writes, and over libfabric."""

import time

import numpy as np
import pytest

from fake_fabric import NEAR_PORTS
from harness import EFA_ROUTES, PROVIDERS, REORDERING_ROUTES, Route, on, raises, require_library_of
from kv_moves import hold_launches
from library_threads import assert_wakes_link_threads, library_threads, wake_ups
from moe_harness import LAYOUTS, PATIENCE, Lockstep, at_once, fake_count, new_group, small_shape, using_device
from moe_histories import SEEDS, run_random_history
from moe_processes import NOTHING, Ranks, states, step, tiny_shape
from tensorferry import moe
from tensorferry.testing.moe.workload import Workload

UCX_DRAM, UCX_VRAM = REORDERING_ROUTES
EFA_DRAM, EFA_VRAM = EFA_ROUTES
LIBFABRIC_TCP = Route("libfabric", "dram", "dram", "fi_tcp")


@pytest.fixture
def device(route, cleanup, monkeypatch):
    require_library_of(route.path)
    monkeypatch.setenv("TENSORFERRY_PATHS", f"{route.path},tcp")
    if route.variant in PROVIDERS:
        monkeypatch.setenv("FI_PROVIDER", PROVIDERS[route.variant])
    return cleanup.enter_context(using_device("gpu" if route.local == "vram" else "cpu"))


def all_refuse_to_connect(ranks, cause):
    def is_refused(rank):
        with raises("NO_PATH", f"a network link is required, but .*{cause}"):
            rank.connect()

    at_once(*(lambda rank=rank: is_refused(rank) for rank in ranks))


def links(rank):
    return [report.link for report in rank.ranks()]


@on([UCX_DRAM, UCX_VRAM, EFA_VRAM, LIBFABRIC_TCP])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_histories(cleanup, device, route, seed):
    number = 4 * seed + len(str(route))
    workload = Workload(small_shape(LAYOUTS[number % 4], ranks=4), "fp8", (0, 3, 9), ragged=True)
    group = new_group(cleanup, device, workload, [0, 1, 2], processes=route.local == "dram", link="network")
    run_random_history(group, np.random.default_rng(number))
    group.run_together(group.new_rounds(3, style="graph"))


@on([UCX_VRAM, EFA_DRAM])
def test_mapped_and_network_peers_in_one_group_and_each_message_is_written(lockstep, route, fabric):
    group = lockstep(small_shape(ranks=3, hidden=1024), connect=False)
    group.ranks[2] = group.new_rank(2, link="network", strict=True)
    at_once(*(rank.connect for rank in group.ranks))
    assert links(group.ranks[0]) == [None, "mapped", "network"]
    batches = group.new_batches()
    reads, bytes_read = fabric.reads, fabric.bytes_read  # The harness has tried UCX with agents of its own.
    for _ in range(20):  # Enough for the sequence numbers to wrap.
        group.run_rounds(batches)
    crossing = sum(int((batch.ids // 3 == 2).any(1).sum()) for batch in batches[:2])
    assert fabric.bytes_written > 20 * crossing * 2048
    assert all(fabric.ports[port].bytes_written > 0 for port in NEAR_PORTS)
    at_once(*(rank.close for rank in group.ranks))
    assert fabric.bytes_read - bytes_read == fabric.reads - reads  # A byte for each read, after writes to VRAM.
    # Each message is read back, but not its flag. So are each link's trial and close, and there are four links.
    messages = 4 * 2 * 20
    assert fabric.reads - reads in (range(messages, messages + 2 * 4 + 1) if route.local == "vram" else [0])


@on([UCX_VRAM])
@pytest.mark.parametrize(("link", "host_nodes"), [("network", 1), ("mapped", 0)])
def test_each_replay_of_a_graph_wakes_the_nics_thread_once(lockstep, route, link, host_nodes):
    group = lockstep(link=link, shape=small_shape())
    batches, arrivals = group.new_batches(), []
    replay = group.device.capture(lambda: arrivals.extend(group.dispatch(batches) for _ in range(3)))
    before = fake_count("host_nodes_run")
    for _ in range(2):
        replay()
    group.check_arrivals(arrivals[-1], batches)
    assert fake_count("host_nodes_run") - before == 2 * host_nodes * len(group.ranks)


@on([UCX_VRAM])
def test_an_eager_call_wakes_the_nics_thread_before_its_kernel_rings(lockstep, route):
    group = lockstep(small_shape(), link="network")
    batches, sent = group.new_batches(), []
    hold_launches(None, True)
    try:
        assert_wakes_link_threads(lambda: sent.append(group.send_dispatch(batches)))
    finally:
        hold_launches(None, False)
    for pending in sent:
        group.check_arrivals(group.receive(pending), batches)


@on([UCX_VRAM, EFA_VRAM])
def test_the_threads_of_an_idle_rank_share_one_rate_of_naps(lockstep, route):
    group = lockstep(small_shape(ranks=3), link="network")
    group.run_rounds()
    assert len(list(library_threads("tf-link"))) > len(group.ranks)
    time.sleep(1.2)
    start, before = time.monotonic(), wake_ups("tf-link")
    time.sleep(0.3)
    naps = wake_ups("tf-link") - before
    assert naps / (time.monotonic() - start) / len(group.ranks) < 600  # One in 2 ms, where each thread took one in 1.
    group.run_rounds()


@on([UCX_VRAM])
@pytest.mark.parametrize(("in_flight", "kernels"), [(1, 4), (2, 3)])
def test_a_send_phase_has_a_wait_kernel_only_if_its_credit_may_be_missing(lockstep, route, in_flight, kernels):
    group = lockstep(small_shape(), link="network", in_flight=in_flight)
    batches, before = group.new_batches(), fake_count("launches")
    arrivals = group.dispatch(batches)
    assert fake_count("launches") - before == kernels * len(group.ranks)
    group.finish(arrivals, batches)


def cpu_and_gpu(cleanup, device, **options):
    """They cannot map each other, like ranks on two hosts."""
    group = Lockstep(cleanup, device(), tiny_shape(2), connect=False, **options)
    on_cpu = moe.Exchange(1, group.shape, device="cpu", store=group.store, **{"log": "error"} | options)
    return group.ranks[0], cleanup.enter_context(on_cpu)


@on([UCX_VRAM])
def test_ranks_that_cannot_map_each_other_take_the_network_and_that_is_no_fallback(cleanup, device, route):
    ranks = cpu_and_gpu(cleanup, device, strict=True)
    at_once(*(rank.connect for rank in ranks))
    assert [links(rank) for rank in ranks] == [[None, "network"], ["network", None]]


@on([UCX_VRAM])
def test_a_graph_has_no_host_node_after_a_failed_trial(lockstep, route, fabric):
    fabric.refuse("remote access")
    group = lockstep(small_shape(), connect=False, link="network")
    all_refuse_to_connect(group.ranks, "(UCX|libfabric)")
    batches, before = group.new_batches(), fake_count("host_nodes_run")
    group.device.capture(lambda: group.keep(group.dispatch(batches)))()
    group.device.synchronize()
    assert fake_count("host_nodes_run") == before


@on([UCX_VRAM, EFA_VRAM])
@pytest.mark.parametrize("refusal", ["gpu direct", "vram registration", "remote access"])
def test_a_failed_registration_or_trial_leads_to_the_proxy_or_to_an_error(cleanup, device, route, fabric, refusal):
    fabric.refuse(refusal)
    ranks = cpu_and_gpu(cleanup, device)
    at_once(*(rank.connect for rank in ranks))
    for report in (ranks[0].ranks()[1], ranks[1].ranks()[0]):
        assert report.link == "proxy"
        assert "the other on the CPU, and RDMA failed: " in report.reason
    ranks = cpu_and_gpu(cleanup, device, link="network")
    all_refuse_to_connect(ranks, "(UCX|libfabric)")
    fabric.refuse()
    if refusal != "gpu direct":  # libfabric looks for that only as it starts.
        at_once(*(rank.connect for rank in ranks))


@on([UCX_DRAM, EFA_DRAM])
@pytest.mark.parametrize("how", ["silently", "with errors"])
def test_a_dead_rail_masks_the_peer_and_its_late_writes_reach_nothing(cleanup, device, route, fabric, how):
    ranks = Ranks(cleanup, tiny_shape(2), link="network")
    first, second = both = ranks.here(0), ranks.here(1)
    at_once(first.connect, second.connect)
    for port in NEAR_PORTS:
        fabric.ports[port].cut(how)
    for rank in both:
        rank.set_timeout(0.3 if how == "silently" else PATIENCE)
    assert at_once(*(lambda rank=rank: step(rank, [0, 1]) for rank in both)) == [[True, False], [False, True]]
    for peer, rank in enumerate(reversed(both)):
        with raises("TIMEOUT|PEER_LOST", f"rank {peer} is masked"):
            rank.check()
        rank.set_timeout(PATIENCE)
    first.disconnect(1)  # The other's writes are still being retried.
    for port in NEAR_PORTS:
        fabric.ports[port].heal()
    at_once(first.connect, second.connect)
    assert at_once(*(lambda rank=rank: step(rank, [0, 1]) for rank in both)) == 2 * [[True, True]]


@on([UCX_DRAM])
def test_close_delivers_and_a_dead_process_is_not_waited_for(cleanup, device, route):
    ranks = Ranks(cleanup, tiny_shape(3, hidden=16384), link="network")
    survivor, leaver, victim = ranks.here(0), ranks.here(1), ranks.apart(2)
    at_once(survivor.connect, leaver.connect, lambda: victim.call("connect"))
    nothing = np.zeros((0, 16384), np.uint16), NOTHING[1]
    sent = survivor.send_dispatch(*nothing)
    leaver.send_dispatch(np.ones((9, 16384), np.uint16), np.zeros((9, 1), np.int32))
    leaver.close()
    victim.kill()
    survivor.set_timeout(PATIENCE / 3)
    assert sent.receive().rank_counts.tolist() == [0, 9, 0]
    assert states(survivor) == ["ACTIVE", "ACTIVE", "GONE"]


@pytest.mark.parametrize(("paths", "cause"), [("tcp", "no RDMA library in common"), ("ucx", "UCX found no RDMA")])
def test_a_network_link_without_rdma_is_refused_by_name(cleanup, paths, cause):
    require_library_of(paths)
    ranks = Ranks(cleanup, tiny_shape(2), link="network", paths=paths)
    all_refuse_to_connect([ranks.here(0), ranks.here(1)], cause)
