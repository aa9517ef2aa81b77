"""The nixl_ep and deep_ep packages, called as vLLM and SGLang call them. A rank is a process, on a GPU if any."""

import contextlib
import importlib
import os
import signal
import warnings
from unittest import mock

import pytest

import elastic_scenarios
from buffers import require_real_gpu
from elastic_scenarios import EXPERTS, HIDDEN, LOCAL, RANKS, TOKENS, TOP_K
from ep_extension_scenarios import compiled_steps, fp4_dispatches, single_batch_overlap
from ep_interfaces import released_interface, released_v2_interface
from etcd_server import Etcd
from harness import raises
from moe_harness import scenario_runner
from nixl_peer import PEER
from tensorferry import moe
from tensorferry.cli.run import STANDINS
from tensorferry.testing.worker import Worker


class Rank:
    def __init__(self, rank, folder):
        global torch, dist, nixl_ep, deep_ep
        torch, dist, nixl_ep, deep_ep = map(
            importlib.import_module, ("torch", "torch.distributed", "nixl_ep", "deep_ep")
        )
        dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
        self.rank, self.device = rank, "cuda" if torch.cuda.is_available() else "cpu"
        self.store = dist.PrefixStore("ep", dist.FileStore(f"{folder}/store"))

    def run(self, scenario, *arguments):
        scenario(self, *arguments)
        return "passed"

    def batch(self, seed, rank=None, experts=EXPERTS, tokens=None):
        rank = self.rank if rank is None else rank
        random = torch.Generator().manual_seed(seed * 100 + rank)
        count = TOKENS - 3 * rank if tokens is None else tokens
        weights, ids = torch.rand(count, experts, generator=random).topk(TOP_K)
        ids[::5, 1] = -1
        ids[::7, 2] = ids[::7, 0]
        x = torch.randn(count, HIDDEN, generator=random).bfloat16()
        return x.to(self.device), ids.to(self.device), weights.to(self.device)

    def experts(self, received):
        """Expert e multiplies by e + 1."""
        if isinstance(received, tuple):
            rows, scales = received
            if scales.dtype == torch.int32:
                scales = (scales.flatten().view(torch.uint8).float() - 127).exp2().view(*rows.shape[:2], -1)
            received = rows.float() * scales.repeat_interleave(128, -1)
        factors = torch.arange(LOCAL, device=self.device) + self.rank * LOCAL + 1
        return (received * factors[:, None, None]).bfloat16()

    def check(self, sums, batch, hosts=range(RANKS), rtol=0.01):
        x, ids, weights = batch
        present = torch.isin(ids // LOCAL, torch.tensor(list(hosts), device=self.device))
        torch.testing.assert_close(sums.float(), x * (weights * (ids + 1) * present).sum(1, True), rtol=rtol, atol=0.02)

    def step(self, buffer, seed, hosts=range(RANKS), experts=EXPERTS):
        x, ids, weights = batch = self.batch(seed, experts=experts or LOCAL * len(hosts))
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, TOKENS, experts, use_fp8=False)
        self.check(buffer.low_latency_combine(self.experts(rows), ids, weights, handle)[0], batch, hosts)
        return rows

    def nixl_buffer(self, **options):
        size = nixl_ep.Buffer.get_rdma_size_hint(
            num_max_dispatch_tokens_per_rank=TOKENS, hidden=HIDDEN, num_ranks=RANKS, num_experts=EXPERTS
        )
        buffer = nixl_ep.Buffer(rank=self.rank, explicitly_destroy=True, **{"tcp_store_group": self.store, **options})
        buffer.update_memory_buffers(num_ranks=RANKS, num_experts_per_rank=LOCAL, num_rdma_bytes=size)
        return buffer

    def deep_buffer(self, **options):
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, RANKS, EXPERTS)
        config = deep_ep.Buffer.get_dispatch_config(RANKS)
        size = max(size, config.get_rdma_buffer_size_hint(2 * HIDDEN, RANKS))
        nvl = config.get_nvl_buffer_size_hint(2 * HIDDEN, RANKS)
        return deep_ep.Buffer(dist.group.WORLD, nvl, size, low_latency_mode=True, explicitly_destroy=True, **options)

    def elastic_buffer(self, kind=None, **options):
        sizes = {"num_max_tokens_per_rank": TOKENS, "hidden": HIDDEN, "num_topk": TOP_K}
        return (kind or deep_ep.ElasticBuffer)(group=dist.group.WORLD, **sizes, **options, explicitly_destroy=True)

    def mask_of(self, query):
        mask = torch.full((RANKS,), 7, dtype=torch.int32, device=self.device)
        query(mask)
        return mask.tolist()


@pytest.fixture(scope="module")
def on_all_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TENSORFERRY_LOG": "error"}
    yield from scenario_runner([Worker(Rank, rank, folder, environment=environment) for rank in range(RANKS)])


@pytest.mark.parametrize(("package", "folder"), [("nixl_ep", "nixl_ep_cu13"), ("deep_ep", "deep_ep")])
def test_the_names_and_signatures_are_those_of_the_released_wheel(on_all_ranks, package, folder):
    if not (PEER / folder).is_dir():
        pytest.skip(f"needs the real {package} in {PEER}, where `make test-python` installs it")
    on_all_ranks(released_interface, package, PEER / folder)


@pytest.mark.parametrize(
    ("package", "path", "name"),
    [("deep_ep", "buffers/elastic.py", "ElasticBuffer"), ("deep_ep_v25", "buffers/ep.py", "EPBuffer")],
)
def test_the_signatures_of_v2_are_those_of_the_released_wheels(on_all_ranks, package, path, name):
    if not (PEER / "deep_ep_v2" / package).is_dir():
        pytest.skip(f"needs the real {package} in {PEER}/deep_ep_v2, where `make test-python` installs it")
    on_all_ranks(released_v2_interface, package, path, name)


@pytest.mark.parametrize("scenario", elastic_scenarios.ALL, ids=lambda scenario: scenario.__name__)
def test_deep_ep_v2(on_all_ranks, scenario):
    on_all_ranks(scenario)


def imports(me):
    import deep_ep_cpp
    from deep_ep.buffer import Buffer
    from deep_ep.utils import EventHandle, EventOverlap

    assert (Buffer, EventHandle, EventOverlap) == (deep_ep.Buffer, deep_ep_cpp.EventHandle, deep_ep.EventOverlap)
    assert (deep_ep_cpp.Config, deep_ep_cpp.topk_idx_t) == (deep_ep.Config, torch.int64)
    assert (nixl_ep.buffer.Buffer, nixl_ep.utils.EventOverlap) == (nixl_ep.Buffer, nixl_ep.EventOverlap)
    assert (nixl_ep.nixl_ep_cpp.topk_idx_t, nixl_ep.DEFAULT_TIMEOUT_MS) == (torch.int32, 30000)
    for build in ("nixl_ep_cu12", "nixl_ep_cu13"):
        assert importlib.import_module(f"{build}.buffer") is nixl_ep.buffer


def test_the_modules_that_programs_import(on_all_ranks):
    on_all_ranks(imports)


def low_latency_tensors(me, package):
    assert importlib.import_module(package).__file__.startswith(str(STANDINS))
    with mock.patch.dict(os.environ, TENSORFERRY_MOE_SEND_BUFFER_MIB="1"):
        buffer = me.nixl_buffer() if package == "nixl_ep" else me.deep_buffer()
    if package == "nixl_ep":
        buffer.connect_ranks(list(range(RANKS)))
    x, ids, weights = batch = me.batch(1)
    everyone = [me.batch(1, rank)[1] for rank in range(RANKS)]
    totals = torch.ones(LOCAL, dtype=torch.int32, device=me.device)
    combine_buffers = []
    for calls, (round_scale, ue8m0) in enumerate([(False, False), (True, False), (True, True)], 1):
        received, counts, handle, event, hook = buffer.low_latency_dispatch(
            x, ids.int(), TOKENS, EXPERTS, totals, round_scale=round_scale, use_ue8m0=ue8m0, async_finish=True
        )
        event.current_stream_wait()
        rows, scales = received
        assert (hook, rows.shape, rows.dtype) == (None, (LOCAL, RANKS * TOKENS, HIDDEN), torch.float8_e4m3fn)
        assert scales.shape == (LOCAL, RANKS * TOKENS, 1 if ue8m0 else 4)
        assert scales.mT.is_contiguous()
        assert handle[2:] == (TOKENS, HIDDEN, EXPERTS)[: 2 if package == "nixl_ep" else 3]
        assert totals.tolist() == (1 + calls * counts).tolist()
        for expert in range(LOCAL):
            wanted = [(each == me.rank * LOCAL + expert).any(1).nonzero().flatten().tolist() for each in everyone]
            spans = [divmod(span, 1 << 32) for span in handle[1][expert].tolist()]
            assert [handle[0][expert, first : first + count].tolist() for first, count in spans] == wanted
            assert counts[expert] == sum(map(len, wanted))
        next_buffer = getattr(buffer, "get_next_combine_buffer", None) or buffer.get_next_low_latency_combine_buffer
        y = me.experts(received)
        combine_buffers.append(next_buffer(handle).copy_(y))
        out = torch.empty_like(x)
        sums, _, _ = buffer.low_latency_combine(y * 0 if ue8m0 else y, ids, weights, handle, zero_copy=ue8m0, out=out)
        assert sums is out
        me.check(out, batch, rtol=0.08)
    with raises("STALE", "in a send buffer"):  # So the last combine has sent them from there.
        buffer.low_latency_combine(combine_buffers[-1], ids, weights, handle)
    next_buffer(handle)  # This ends the one before the last, which was never sent.
    for results in combine_buffers:
        with raises("STALE", "in a send buffer"):
            buffer.low_latency_combine(results, ids, weights, handle)
    buffer.destroy()


@pytest.mark.parametrize("package", ["nixl_ep", "deep_ep"])
def test_low_latency_tensors(on_all_ranks, package):
    on_all_ranks(low_latency_tensors, package)


def zero_copy_without_room(me):
    buffer = me.deep_buffer()
    x, ids, weights = batch = me.batch(18)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS, use_fp8=False)
    with pytest.warns(RuntimeWarning, match="will copy the results: .* needs moe_send_buffer_mib=1") as warned:
        for _ in range(2):
            buffer.get_next_low_latency_combine_buffer(handle).copy_(me.experts(rows))
            me.check(buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)[0], batch)
    assert len(warned) == 1
    buffer.destroy()


def test_zero_copy_without_send_buffers_warns_once_and_copies(on_all_ranks):
    on_all_ranks(zero_copy_without_room)


def dual_batch_overlap(me, proxy):
    buffer = me.nixl_buffer(disable_ll_nvlink=proxy)
    buffer.connect_ranks(list(range(RANKS)))
    assert buffer._low_latency.ranks()[me.rank - 1].link == ("proxy" if proxy else "mapped")
    batches = me.batch(2), me.batch(3)
    sent = [buffer.dispatch(x, ids, TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True) for x, ids, _ in batches]
    returned = []
    for (_, ids, weights), (rows, _, handle, _, hook) in zip(batches, sent, strict=True):
        hook()
        returned.append(buffer.combine(me.experts(rows), ids, weights, handle, return_recv_hook=True))
    for batch, (sums, _, hook) in zip(batches, returned, strict=True):
        hook()
        me.check(sums, batch)
    buffer.barrier()
    buffer.destroy()


@pytest.mark.parametrize("proxy", [False, True])
def test_dual_batch_overlap(on_all_ranks, proxy):
    on_all_ranks(dual_batch_overlap, proxy)


def meeting_in_etcd(me, url):
    with mock.patch.dict(os.environ, NIXL_ETCD_ENDPOINTS=url):
        buffer = me.nixl_buffer(tcp_store_group=None)
    buffer.connect_ranks([rank for rank in range(RANKS) if rank != me.rank])
    me.step(buffer, 1)
    dist.barrier()
    buffer.destroy()


def test_without_a_store_nixl_ep_meets_in_etcd(on_all_ranks, tmp_path):
    with Etcd(tmp_path) as etcd:
        on_all_ranks(meeting_in_etcd, etcd.url)
        assert etcd.contents()


def scaling(me):
    buffer = me.nixl_buffer()
    old = me.rank < 2
    if old:
        buffer.connect_ranks([0, 1])
        assert me.step(buffer, 4, [0, 1], None).shape[1] == 2 * TOKENS
        assert me.mask_of(buffer.query_mask_buffer) == [0, 0, 1]
    buffer.set_tcp_store_group(dist.PrefixStore("later", me.store))
    buffer.connect_ranks([0, 1, 2], activate=False)
    buffer.set_tcp_store_group(None)
    for seed in range(1 if old else 3):
        me.step(buffer, seed, [0, 1] if old else [2])
    for rank in [2] if old else [0, 1]:
        buffer.update_mask_buffer(rank, mask=False)
    assert me.step(buffer, 5, range(3), None).shape[1] == 3 * TOKENS
    if old:
        buffer.disconnect_ranks([2])
        me.step(buffer, 6, [0, 1], None)
    buffer.destroy()


def test_scaling_up_and_down(on_all_ranks):
    on_all_ranks(scaling)


def graphs(me):
    low_latency, normal = me.nixl_buffer(), me.deep_buffer()
    x, ids, weights = me.batch(20)

    def step():
        rows, _, handle, _, hook = low_latency.dispatch(x, ids, TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True)
        hook()
        sums, event, _ = low_latency.combine(me.experts(rows), ids, weights, handle, async_finish=True)
        event.current_stream_wait()
        _, _, per_expert, _, _ = normal.get_dispatch_layout(ids, EXPERTS)
        rows, local_ids, local_weights, _, handle, _ = normal.dispatch(
            x, num_tokens_per_expert=per_expert, topk_idx=ids, topk_weights=weights, num_worst_tokens=RANKS * TOKENS
        )
        y = (rows * (local_weights * (local_ids + me.rank * LOCAL + 1)).sum(1, True)).bfloat16()
        return sums, normal.combine(y, handle)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    low_latency.connect_ranks([0, 1, 2])
    for seed in (21, 22, 23):
        for tensor, values in zip((x, ids, weights), me.batch(seed), strict=True):
            tensor.copy_(values)
        graph.replay()
        for sums in results:
            me.check(sums, (x, ids, weights))
    low_latency.destroy()
    normal.destroy()


def test_a_graph_that_was_captured_before_the_ranks_connected(on_all_ranks):
    require_real_gpu()
    on_all_ranks(graphs)


def recovery(me):
    buffer = me.nixl_buffer(timeout_ms=2000)
    buffer.connect_ranks([0, 1, 2])
    if me.rank < 2:
        me.step(buffer, 7, [0, 1])
        assert me.mask_of(buffer.query_mask_buffer) == [0, 0, 1]
    dist.barrier()
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer.clean_mask_buffer()
    me.step(buffer, 8)
    assert me.mask_of(buffer.query_mask_buffer) == [0, 0, 0]
    buffer.destroy()


def test_recovery_after_a_timeout(on_all_ranks):
    on_all_ranks(recovery)


def losing_a_rank(me, shrink):
    buffer = me.deep_buffer(enable_shrink=shrink)
    if me.rank < 2 and shrink:
        me.step(buffer, 9, [0, 1])
        assert me.mask_of(buffer.low_latency_query_mask_buffer) == [0, 0, 1]
    for _ in range(2 if me.rank < 2 and not shrink else 0):
        x, ids, weights = me.batch(9)
        with raises("PEER_LOST", "rank [0-2]"):
            for _ in range(2):  # A GPU may not have got that far when the first calls return.
                rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS, use_fp8=False)
                sums, _, _ = buffer.low_latency_combine(rows, ids, weights, handle)
                assert sums[(ids // LOCAL == 2).any(1)].isnan().all()
    buffer.destroy()


@pytest.mark.parametrize("shrink", [False, True])
def test_deep_ep_goes_on_without_a_rank_only_if_asked_to(on_all_ranks, shrink):
    on_all_ranks(losing_a_rank, shrink)


def asking_for_the_fabric(me):
    for options, is_allowed in (({}, False), ({"allow_mnnvl": True}, True), ({"use_fabric": True}, True)):
        with mock.patch.object(moe, "Exchange", wraps=moe.Exchange) as made:
            me.deep_buffer(**options).destroy()
        assert made.call_args.kwargs["allow_fabric"] is is_allowed


def test_deep_ep_maps_other_hosts_only_if_asked_to(on_all_ranks):
    on_all_ranks(asking_for_the_fabric)


def normal_mode(me, package, async_finish):
    if package == "deep_ep":
        buffer = me.deep_buffer(allow_mnnvl=True, use_fabric=True)
        dispatch, combine = buffer.dispatch, buffer.combine
    else:
        buffer = me.nixl_buffer()
        buffer.connect_ranks([0, 1, 2])
        dispatch, combine = buffer.ht_dispatch, buffer.ht_combine

    def finished(call, *arguments, **keywords):
        *results, event = call(*arguments, previous_event=buffer.capture(), async_finish=async_finish, **keywords)
        with event:
            assert (event.event is not None) == async_finish
        return results

    x, ids, weights = batch = me.batch(10, tokens=300)
    all_x, all_ids, all_weights = map(
        torch.cat, zip(*(me.batch(10, rank, tokens=300) for rank in range(RANKS)), strict=True)
    )
    mine = all_ids // LOCAL == me.rank
    chosen = mine.any(1)
    counts = [int((all_ids == me.rank * LOCAL + expert).sum()) for expert in range(LOCAL)]
    per_rank, _, per_expert, in_rank = finished(buffer.get_dispatch_layout, ids, EXPERTS)
    assert per_expert.tolist() == [int((ids == expert).sum()) for expert in range(EXPERTS)]
    assert per_rank.tolist() == [int((ids // LOCAL == rank).any(1).sum()) for rank in range(RANKS)]
    layout = {"num_tokens_per_rank": per_rank, "is_token_in_rank": in_rank, "num_tokens_per_expert": per_expert}
    routed = {**layout, "topk_idx": ids, "topk_weights": weights}

    rows, local_ids, local_weights, listed, handle = finished(dispatch, x, expert_alignment=128, **routed)
    assert torch.equal(rows, all_x[chosen])
    assert torch.equal(local_ids, torch.where(mine, all_ids % LOCAL, -1)[chosen])
    assert torch.equal(local_weights, (all_weights * mine)[chosen])
    assert listed == [-(-count // 128) * 128 for count in counts]
    ends = chosen.view(RANKS, -1).sum(1).cumsum(0).tolist()
    if package == "deep_ep":
        rank_prefix_matrix, _, _, source_tokens, same_in_rank, _ = handle
        assert (rank_prefix_matrix.shape, rank_prefix_matrix[:, me.rank].tolist()) == ((RANKS, RANKS), ends)
        assert torch.equal(source_tokens, chosen.nonzero().flatten().int() % 300)
    else:
        same_in_rank, _, _, _, _, _, rank_prefix_sum, _, _, _ = handle
        assert rank_prefix_sum.tolist() == ends
    assert torch.equal(same_in_rank, in_rank)
    y = (rows * (local_weights * (local_ids + me.rank * LOCAL + 1)).sum(1, True)).bfloat16()
    sums, returned_weights = finished(combine, y, handle, topk_weights=local_weights)
    me.check(sums, batch)
    assert torch.equal(returned_weights, weights * (ids >= 0))
    assert torch.equal(finished(combine, y * 0, handle, bias=(x, x))[0], 2 * x)

    buffer.clean_low_latency_buffer(TOKENS, HIDDEN, EXPERTS) if package == "deep_ep" else buffer.barrier()
    me.step(buffer, 11)

    scales = weights.T.contiguous().T
    (again, their_scales), *nothing = finished(dispatch, (x.to(torch.float8_e4m3fn), scales), handle=handle)
    assert torch.equal(again.view(torch.uint8), rows.to(torch.float8_e4m3fn).view(torch.uint8))
    assert torch.equal(their_scales, all_weights[chosen])
    assert nothing == [None] * 4

    plain, no_ids, _, listed, _ = finished(dispatch, x, **layout)
    assert (torch.equal(plain, rows), no_ids, listed) == (True, None, counts)

    padded, padded_ids, _, listed, _ = finished(dispatch, x, num_worst_tokens=900, **routed)
    assert (len(padded), listed, torch.equal(padded[: len(rows)], rows)) == (900, [], True)
    assert (padded_ids[len(rows) :] == -1).all()
    buffer.destroy()


@pytest.mark.parametrize(("package", "async_finish"), [("deep_ep", False), ("deep_ep", True), ("nixl_ep", True)])
def test_normal_mode(on_all_ranks, package, async_finish):
    on_all_ranks(normal_mode, package, async_finish)


def replaced_buffer(me):
    """As Megatron does when a later layer has wider rows."""
    x, ids, weights = me.batch(12)
    buffer = deep_ep.Buffer(dist.group.WORLD)
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    routed = {"num_tokens_per_expert": per_expert, "topk_idx": ids, "topk_weights": weights}
    rows, _, _, _, handle, _ = buffer.dispatch(x, **routed)
    buffer = deep_ep.Buffer(dist.group.WORLD)
    buffer.dispatch(x.repeat(1, 2), **routed)
    assert torch.equal(buffer.dispatch(-x, handle=handle)[0], -rows)
    assert torch.equal(buffer.combine(rows, handle)[0], x * in_rank.sum(1, True))
    dist.barrier()


def test_a_normal_handle_outlives_its_buffer(on_all_ranks):
    on_all_ranks(replaced_buffer)


def layout_for_two_hosts(me):
    buffer = nixl_ep.Buffer(rank=me.rank)
    buffer.update_memory_buffers(num_ranks=16, num_experts_per_rank=2, num_rdma_bytes=0)
    ids = torch.tensor([[0, 15], [16, 3], [-1, 2], [-1, -1]], device=me.device)
    assert buffer.get_dispatch_layout(ids, 32)[1].tolist() == [3, 1]
    assert buffer.get_dispatch_layout(ids[:0], 32)[1].tolist() == [0, 0]
    buffer.destroy()


def test_the_layout_counts_tokens_for_each_eight_ranks(on_all_ranks):
    on_all_ranks(layout_for_two_hosts)


@contextlib.contextmanager
def odd_defaults():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def modes(me, first):
    x, ids, weights = batch = me.batch(13)

    def use(buffer, totals, gain):
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS, totals, use_fp8=False)
        y = buffer.get_next_low_latency_combine_buffer(handle).copy_(me.experts(rows) * gain)
        sums, _, _ = buffer.low_latency_combine(y, ids, weights, handle, zero_copy=True)
        scratch = buffer.get_local_buffer_tensor(torch.int8).zero_()
        layout = buffer.get_dispatch_layout(ids, EXPERTS)
        *arrived, _, normal, _ = buffer.dispatch(x, None, *layout[:2], layout[3], layout[2], ids, weights)
        biased, returned_weights, _ = buffer.combine(arrived[0], normal, arrived[2], x * gain)
        me.check(sums, batch)
        results = [rows, counts, *handle, y, sums, scratch, *layout, *arrived, *normal, biased, returned_weights]
        return [each for each in results if isinstance(each, torch.Tensor)]

    others = {"grad": torch.enable_grad, "defaults": odd_defaults}
    with ({"inference": torch.inference_mode, "no_grad": torch.no_grad} | others)[first]():
        buffer, totals = me.deep_buffer(), torch.zeros(LOCAL, dtype=torch.int32, device=me.device)
        earlier = use(buffer, totals, torch.ones((), device=me.device, requires_grad=True))
    later = use(buffer, totals, 1)
    assert [(each.dtype, each.device) for each in earlier] == [(each.dtype, x.device) for each in later]
    assert not any(each.is_inference() or each.requires_grad for each in later)
    assert torch.equal(totals, 2 * later[1])
    buffer.destroy()


@pytest.mark.parametrize("first", ["inference", "no_grad", "grad", "defaults"])
def test_no_result_depends_on_the_mode_of_the_first_call(on_all_ranks, first):
    on_all_ranks(modes, first)


def test_the_fp4_dispatches_of_deep_eps_forks(on_all_ranks):
    on_all_ranks(fp4_dispatches)


@pytest.mark.parametrize("fork", ["Blackwell", "Hopper"])
def test_single_batch_overlap(on_all_ranks, fork):
    on_all_ranks(single_batch_overlap, fork)


@pytest.mark.parametrize("mode", ["low latency", "normal", "elastic", "nixl_ep"])
def test_the_calls_compile_without_a_break_and_have_gradients(on_all_ranks, mode):
    on_all_ranks(compiled_steps, mode)


def interruption(me, mode):
    buffer = me.deep_buffer()
    x, ids, _ = me.batch(14)
    per_expert = buffer.get_dispatch_layout(ids, EXPERTS)[2]

    def dispatch():
        if mode == "normal":
            return buffer.dispatch(x, num_tokens_per_expert=per_expert, topk_idx=ids)[3]
        return buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS)[1].tolist()

    counts = dispatch()
    dist.barrier()
    if me.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            dispatch()
    dist.barrier()
    for _ in range(3 if me.rank == 0 else 4):
        assert dispatch() == counts
    buffer.destroy()


@pytest.mark.parametrize("mode", ["normal", "low latency"])
def test_a_buffer_is_usable_after_ctrl_c(on_all_ranks, mode):
    if mode != "normal" and importlib.import_module("torch").cuda.is_available():
        pytest.skip("on a GPU this call does not wait")
    on_all_ranks(interruption, mode)


def mistakes(me):
    buffer = me.nixl_buffer()
    buffer.connect_ranks([0, 1, 2])
    x, ids, weights = me.batch(12)
    rows, _, handle, _, _ = buffer.dispatch(x, ids, TOKENS, use_fp8=False)  # Their checks are now remembered.
    buffer.combine(rows, ids, weights, handle)
    buffer.dispatch(x, ids, TOKENS)
    for call, cause in [
        (lambda: buffer.update_memory_buffers(RANKS, LOCAL, 1 << 20), "only once"),
        (lambda: buffer.dispatch(x, ids, TOKENS, EXPERTS + 1), "multiple of 4 from 12 to 12"),
        (lambda: buffer.dispatch(x, ids, 2, EXPERTS), "max_tokens is 2"),
        (lambda: buffer.dispatch(x, ids, 100 * TOKENS, EXPERTS), "the exchange was made for"),
        (lambda: buffer.dispatch(x.float(), ids, TOKENS), "x has the type float32"),
        (lambda: buffer.dispatch(x.T.contiguous().T, ids, TOKENS), "x is not contiguous"),
        (lambda: buffer.dispatch(x, ids, TOKENS, None, ids[0].long()), "must be 4 int32 values"),
        (lambda: buffer.combine(rows[1:], ids, weights, handle), "y has the shape"),
        (lambda: buffer.combine(rows, ids, weights, handle, out=x.float()), "out has the type float32"),
        (lambda: buffer.dispatch(x[0], ids, TOKENS), "two dimensions"),
        (lambda: buffer.dispatch(x, ids, TOKENS, use_ue8m0=True), "needs round_scale"),
        (lambda: buffer.dispatch(x, ids, TOKENS, async_finish=True, return_recv_hook=True), "exclude each other"),
        (lambda: buffer.combine(x, ids, weights, (x, x, TOKENS, HIDDEN)), "the very object"),
        (lambda: buffer.update_mask_buffer(me.rank, True), "cannot mask itself"),
        (lambda: nixl_ep.Buffer().barrier(), "no memory"),
        (lambda: deep_ep.Buffer(None, comm=object()), "torch.distributed group"),
    ]:
        with raises("INVALID_ARGUMENT|LIMIT_EXCEEDED", cause):
            call()
    me.step(buffer, 12)
    buffer.destroy()


def test_mistakes_are_named_and_the_next_call_works(on_all_ranks):
    on_all_ranks(mistakes)
