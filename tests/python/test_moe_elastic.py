"""Ranks that join, leave, lag and die. Every round is checked against the ranks that each survivor calls active."""

import threading

import numpy as np
import pytest

from etcd_server import Etcd
from harness import open_descriptors, raises, require_ucx
from moe_harness import FORMATS, LAYOUTS, PATIENCE, at_once, new_group, small_shape
from moe_histories import DEADLINE, SEEDS, each_rank, kill, run_random_history
from tensorferry import moe
from tensorferry.testing.moe import reference
from tensorferry.testing.moe.workload import MOMENTS, Fault, Workload

both_links = pytest.mark.parametrize("link", ["mapped", "proxy"])
threads_and_processes = pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])


@pytest.mark.parametrize("transports", ["sm", "tcp"])
def test_ranks_meet_in_etcd_and_exchange_over_ucx(cleanup, device, tmp_path, monkeypatch, transports):
    require_ucx()
    monkeypatch.setenv("UCX_TLS", transports)
    etcd = cleanup.enter_context(Etcd(tmp_path))
    workload = Workload(small_shape(ranks=3), "bf16", (0, 3, 9), ragged=True)
    group = new_group(cleanup, device, workload, processes=True, store=f"etcd://{etcd.url}", link="proxy", paths="ucx")
    group.run_rounds(group.new_rounds(3))
    assert any(key.startswith("/tensorferry-moe/") for key in etcd.contents())
    kill(group, 1, MOMENTS[0])
    group.admit([1])
    group.run_rounds(group.new_rounds(3))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("links", ["mapped", "proxy", "mixed"])
@threads_and_processes
def test_random_histories(cleanup, device, processes, links, seed):
    number = 6 * seed + 2 * ["mapped", "proxy", "mixed"].index(links) + processes
    random = np.random.default_rng(number)
    workload = Workload(small_shape(LAYOUTS[number % 4], ranks=4), FORMATS[number // 2 % 4], (0, 3, 9), ragged=True)
    group = new_group(cleanup, device, workload, [0, 1], processes=processes, link=None if links == "mixed" else links)
    group.admit([2], **({"link": "proxy", "paths": "tcp"} if links == "mixed" else {}))
    run_random_history(group, random)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("layout", "format", "summing"),
    [
        ("expert_major", "nvfp4", reference.Summing(as_fp8=True)),
        ("packed", "bf16", reference.Summing("float16", weighted=False)),
    ],
    ids=["expert_major", "packed"],
)
def test_random_histories_with_repeats_and_signals(cleanup, device, layout, format, summing, seed):
    random = np.random.default_rng([seed, len(layout)])
    signalled = layout == "expert_major"
    workload = Workload(small_shape(layout, ranks=4), format, (0, 9), True, summing, repeats=True, signalled=signalled)
    group = new_group(cleanup, device, workload, [0, 1])
    group.admit([2], link="proxy", paths="tcp")
    run_random_history(group, random)


@pytest.mark.parametrize("seed", SEEDS)
@threads_and_processes
def test_random_histories_with_send_buffers(cleanup, device, processes, seed):
    random = np.random.default_rng([seed, processes, 2])
    shape = small_shape(LAYOUTS[(2 * seed + processes) % 4], ranks=4)
    workload = Workload(shape, "bf16", (0, 9), ragged=True, exposes=True, views=True)
    group = new_group(cleanup, device, workload, [0, 1], processes=processes)
    group.admit([2], **({"link": "proxy", "paths": "tcp"} if processes else {}))
    run_random_history(group, random)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("exposes", [False, True])
def test_random_histories_of_few_rank_major_tokens(cleanup, device, exposes, seed):
    shape = small_shape("rank_major", ranks=4)
    workload = Workload(shape, "bf16", (0, 1, 4, 9), ragged=True, exposes=exposes, views=exposes)
    group = new_group(cleanup, device, workload, [0, 1])
    group.admit([2], **({} if exposes else {"link": "proxy", "paths": "tcp"}))
    run_random_history(group, np.random.default_rng([seed, exposes, 3]))


@both_links
def test_sigkill_at_any_instant_and_a_replacement(cleanup, device, link):
    group = new_group(cleanup, device, Workload(small_shape(ranks=3), "fp8"), processes=True, link=link)
    group.run_together(group.new_rounds(1))
    group.ask_all("set_timeout", DEADLINE)
    victim = group.members.pop(1)
    cleanup.callback(victim.kill)
    rounds = group.new_rounds(5000, style="graph")
    victim.begin("run_rounds", rounds)
    threading.Timer(0.2, victim.process.kill).start()
    while group.run_rounds(rounds[:5]) != {0: [0, 2], 2: [0, 2]}:
        del rounds[:5]
    group.ask_all("set_timeout", PATIENCE)
    group.admit([1])
    group.run_together(group.new_rounds(2, style="graph"))


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_rank_that_stops_at_each_step(cleanup, device, moment):
    group = new_group(cleanup, device, Workload(small_shape(ranks=3)))
    kill(group, 1, moment)
    assert {reports[1].state for reports in group.ask_all("ranks").values()} == {moe.RankState.TIMED_OUT}


@both_links
def test_a_slow_rank_that_writes_late_harms_nobody(cleanup, device, link):
    group = new_group(cleanup, device, Workload(small_shape(ranks=3)), link=link)
    slow = group.members.pop(2)
    cleanup.callback(slow.kill)
    group.ask_all("set_timeout", DEADLINE)
    group.run_together(missed := group.new_rounds(1))
    group.ask_all("set_timeout", PATIENCE)
    group.admit([2])
    slow.begin("run_rounds", [*missed, *group.new_rounds(3)])
    group.run_together(group.new_rounds(6))
    assert slow.result() == [2]


def test_a_longer_deadline_spares_a_slow_rank_and_a_dropped_one_can_return(cleanup, device):
    group = new_group(cleanup, device, Workload(small_shape()), timeout=0.05)
    group.ask_all("set_timeout", PATIENCE)
    rounds = group.new_rounds(2)
    group.run_together(rounds[:1], {1: [Fault(rounds[0].seed, "before dispatch", 0.3)]})
    each_rank(group, "set_timeout", {0: 0.05})
    assert group.call_each("run_rounds", {0: [rounds[1:]]}) == {0: [0]}
    assert group.call_each("run_rounds", {1: [rounds[1:]]}) == {1: [1]}
    with raises("STALE", "missed the deadline; connect to it again"):
        each_rank(group, "unmask", {0: 1})
    group.ask_all("set_timeout", PATIENCE)
    group.connect([1])
    group.run_together(group.new_rounds(2))


def test_a_rank_joins_masked_and_warms_up_alone(cleanup, device):
    group = new_group(cleanup, device, Workload(small_shape(ranks=3)), [0, 1])
    group.start([2])
    group.connect([2], active=False)
    apart = {2: [group.new_rounds(5)]} | dict.fromkeys((0, 1), (group.new_rounds(2),))
    assert group.call_each("run_rounds", apart) == {0: [0, 1], 1: [0, 1], 2: [2]}
    each_rank(group, "unmask", {0: 2, 1: 2, 2: [0, 1]})
    group.run_together(group.new_rounds(3, style="graph"))


def test_a_rank_that_closes_is_not_waited_for(lockstep):
    group = lockstep(small_shape(ranks=3), timeout=1e6)
    group.ranks.pop().close()
    batches = group.new_batches()
    group.finish(group.dispatch(batches), batches)
    assert group.states(0) == ["ACTIVE", "ACTIVE", "GONE"]
    (mask,) = group.upload([np.full(3, 7, np.int32)])
    group.ranks[0].read_mask(mask)
    assert group.device.read(mask).tolist() == [0, 0, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sums_that_lack_a_rank_can_be_made_nan(lockstep, layout):
    group = lockstep(small_shape(layout, max_tokens=30), nan_for_missing=True)
    group.run_rounds(group.new_batches(ragged=True))
    group.ranks.pop().close()
    batches = group.new_batches(ragged=True)
    arrivals = group.dispatch(batches)
    (sums,) = group.receive(group.send_combine(group.check_arrivals(arrivals, batches), arrivals))
    lacking = (batches[0].ids >= 3).any(1, keepdims=True)
    assert 0 < lacking.sum() < 30
    whole = reference.combined(group.shape, batches[0], [0])
    np.testing.assert_array_equal(group.device.read(sums), np.where(lacking, 0x7FFF, whole))


def test_links_are_reported_and_can_be_forced(lockstep):
    group = lockstep(small_shape(ranks=3), connect=False)
    group.ranks[2] = group.new_rank(2, link="proxy")
    at_once(*(rank.connect for rank in group.ranks))
    assert [(report.link, report.reason) for report in group.ranks[0].ranks()] == [
        (None, ""),
        ("mapped", ""),
        ("proxy", "the peer asks for the proxy"),
    ]
    group.run_rounds()

    def refused(rank, peer, code):
        with raises(code, "proxy"):
            rank.connect(peer)

    mapped, strict = group.new_rank(0, link="mapped"), group.new_rank(0, strict=True)
    at_once(lambda: refused(mapped, 2, "NO_PATH"), lambda: refused(group.ranks[2], 0, "NO_PATH"))
    at_once(lambda: refused(strict, 2, "SLOW_PATH"), lambda: group.ranks[2].connect(0))


@both_links
def test_reconnecting_leaks_no_descriptor(lockstep, link):
    group = lockstep(small_shape(), link=link)
    counts = []
    for _ in range(8):
        at_once(*(rank.connect for rank in group.ranks))
        group.run_rounds()
        counts.append(open_descriptors())
    assert min(counts[-3:]) <= max(counts[:3])
