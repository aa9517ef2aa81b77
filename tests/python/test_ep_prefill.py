"""The high-throughput mode of the EP stand-ins with any number of tokens, on one host and on several.

A rank is a process, on a GPU if any. The ranks of a host share a boot id, and hosts reach each other over loopback.
"""

import importlib
import re
import urllib.request
from unittest import mock

import pytest

from boot_ids import REACHABLE, require_mount_namespaces, take_boot_id
from buffers import require_real_gpu
from harness import raises
from moe_harness import scenario_runner
from ports import free_port
from tensorferry import moe
from tensorferry.testing.worker import Worker

HOSTS, RANKS_PER_HOST, LOCAL, HIDDEN, TOP_K = 3, 2, 2, 4096, 4
RANKS = HOSTS * RANKS_PER_HOST
EXPERTS = RANKS * LOCAL
SMALL_BUFFER = 16 << 20  # So that a few hundred tokens take several rounds.


class Rank:
    def __init__(self, rank, boot_id, store, port):
        global torch, nixl_ep
        take_boot_id(boot_id)
        torch, nixl_ep = map(importlib.import_module, ("torch", "nixl_ep"))
        importlib.import_module("_tensorferry_ep.prefill_hops").BUFFER_BYTES = SMALL_BUFFER
        importlib.import_module("_tensorferry_ep.buffer").NORMAL_TOKENS = 40
        self.rank, self.store, self.port = rank, store, port

    def run(self, scenario, *arguments):
        buffer = nixl_ep.Buffer(rank=self.rank, low_latency_mode=False, tcp_store_group=self.store, timeout_ms=30_000)
        buffer.update_memory_buffers(RANKS, LOCAL, 0)
        buffer.connect_ranks(range(RANKS))
        try:
            scenario(self, buffer, *arguments)
            buffer.barrier()
        finally:
            buffer.destroy()
        return "passed"

    def bytes_from_other_hosts(self, operation):
        host, place = divmod(self.rank, RANKS_PER_HOST)
        text = urllib.request.urlopen(f"http://127.0.0.1:{self.port}/metrics").read().decode()
        labels = f'exchange="normal/place{place}",rank="{host}",operation="{operation}",link="(?:proxy|network)"'
        return sum(map(float, re.findall(rf"moe_received_bytes_total{{{labels}}} (\S+)", text)))


@pytest.fixture(scope="module")
def on_all_hosts(tmp_path_factory):
    require_mount_namespaces()
    boot_ids = [tmp_path_factory.mktemp("host") / "boot_id" for _ in range(HOSTS)]
    for host, file in enumerate(boot_ids):
        file.write_text(f"host {host}")
    with moe.StoreServer() as store:
        workers = []
        for rank, port in enumerate(free_port() for _ in range(RANKS)):
            variables = {"OMP_NUM_THREADS": "1", "TENSORFERRY_LOG": "error", "TENSORFERRY_METRICS_PORT": str(port)}
            arguments = rank, boot_ids[rank // RANKS_PER_HOST], store.address, port
            workers.append(Worker(Rank, *arguments, environment=variables | REACHABLE))
        yield from scenario_runner(workers)


def batch_of(rank, tokens, seed=0):
    """Small whole numbers, so that no sum is rounded."""
    random = torch.Generator().manual_seed(seed * RANKS + rank)
    count = tokens * (rank % 3) // 2
    ids = torch.rand(count, EXPERTS, generator=random).topk(TOP_K).indices
    ids[::5, 1] = -1
    weights = torch.randint(1, 3, (count, TOP_K), generator=random).float()
    x = torch.randint(-3, 4, (count, HIDDEN), generator=random).bfloat16()
    return tuple(each.to("cuda" if torch.cuda.is_available() else "cpu") for each in (x, ids, weights))


def dispatch(buffer, x, ids, weights, **keywords):
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    return buffer.ht_dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights, **keywords)


def experts(rows, local_ids, local_weights):
    """Expert e multiplies by e % 2 + 1."""
    return rows * (local_weights * (local_ids + 1)).sum(1, True).bfloat16()


def layer(buffer, x, ids, weights, **keywords):
    rows, local_ids, local_weights, _, handle, _ = dispatch(buffer, x, ids, weights, **keywords)
    return buffer.ht_combine(experts(rows, local_ids, local_weights), handle)[0]


def factors_of(ids, weights):
    return (weights * (ids % LOCAL + 1) * (ids >= 0)).sum(1, True).bfloat16()


def order_and_sums(me, buffer, tokens):
    x, ids, weights = batch = batch_of(buffer.rank, tokens)
    batches = [batch_of(rank, tokens) for rank in range(RANKS)]
    all_x, all_ids, all_weights = map(torch.cat, zip(*batches, strict=True))
    mine = all_ids // LOCAL == buffer.rank
    chosen = mine.any(1)

    rows, local_ids, local_weights, counts, handle, _ = dispatch(buffer, *batch)
    assert torch.equal(rows, all_x[chosen])
    assert torch.equal(local_ids, torch.where(mine, all_ids % LOCAL, -1)[chosen])
    assert torch.equal(local_weights, (all_weights * mine)[chosen])
    assert counts == [int((all_ids == buffer.rank * LOCAL + expert).sum()) for expert in range(LOCAL)]
    by_source = [int((their_ids // LOCAL == buffer.rank).any(1).sum()) for _, their_ids, _ in batches]
    assert handle[6].tolist() == torch.tensor(by_source).cumsum(0).tolist()

    ranks_of_token = buffer.get_dispatch_layout(ids, EXPERTS)[3].sum(1, True)
    sums, returned, _ = buffer.ht_combine(rows, handle, local_weights, bias=x)
    assert torch.equal(sums, x * (ranks_of_token + 1))
    assert torch.equal(returned, weights * (ids >= 0))
    assert torch.equal(buffer.ht_combine(rows.float(), handle, bias=x)[0], sums.float())

    (again, scales), *_ = buffer.ht_dispatch((x.to(torch.float8_e4m3fn), weights), handle=handle)
    assert torch.equal(again.bfloat16(), rows)
    assert torch.equal(scales, all_weights[chosen])
    is_mapped = [[peer.link == "mapped" for peer in hop.exchange.ranks() if peer.link] for hop in buffer._prefill.hops]
    assert is_mapped == [[False] * (HOSTS - 1), [True] * (RANKS_PER_HOST - 1)]


@pytest.mark.parametrize("tokens", [0, 6, 400])
def test_forwarded_rows_come_in_the_order_of_their_sources(on_all_hosts, tokens):
    on_all_hosts(order_and_sums, tokens)


def crossings(me, buffer):
    x, ids, weights = batch_of(buffer.rank, 200)
    layer(buffer, *batch_of(buffer.rank, 0))  # It connects.
    before = [me.bytes_from_other_hosts(operation) for operation in ("dispatch", "combine")]
    assert torch.equal(layer(buffer, x, ids, weights), x * factors_of(ids, weights))
    after = [me.bytes_from_other_hosts(operation) for operation in ("dispatch", "combine")]

    def tokens_for_host(source, target):
        return int((batch_of(source, 200)[1] // (LOCAL * RANKS_PER_HOST) == target).any(1).sum())

    own, place = divmod(buffer.rank, RANKS_PER_HOST)
    others = [other for other in range(HOSTS) if other != own]
    came = sum(tokens_for_host(other * RANKS_PER_HOST + place, own) for other in others)
    came_back = sum(tokens_for_host(buffer.rank, other) for other in others)
    # The counts take less than a row.
    assert [(late - early) // (2 * HIDDEN) for early, late in zip(before, after, strict=True)] == [came, came_back]


def test_a_token_crosses_to_each_host_once_and_one_sum_comes_back(on_all_hosts):
    on_all_hosts(crossings)


def without_waiting(me, buffer):
    x, ids, weights = batch = batch_of(buffer.rank, 40)
    assert torch.equal(layer(buffer, *batch, num_worst_tokens=200 * (buffer.rank != 2)), x * factors_of(ids, weights))
    with raises("LIMIT_EXCEEDED", "41 tokens; with num_worst_tokens the limit is 40"):
        layer(buffer, *batch_of(2, 41), num_worst_tokens=200)


def test_ranks_that_never_wait_forward_too_and_stay_in_step_with_one_that_does(on_all_hosts):
    on_all_hosts(without_waiting)


def beside_compute(me, buffer):
    """Each call's rows are freed while it may still run, and the compute stream then asks for memory of their size."""
    for seed in range(3):
        x, ids, weights = batch_of(buffer.rank, 400, seed)
        rows, local_ids, local_weights, _, handle, event = dispatch(buffer, x.clone(), ids, weights, async_finish=True)
        expected = x * factors_of(ids, weights)
        event.current_stream_wait()
        sums, _, event = buffer.ht_combine(experts(rows, local_ids, local_weights), handle, async_finish=True)
        torch.zeros_like(rows)
        event.current_stream_wait()
        assert torch.equal(sums, expected)


def test_asynchronous_calls_keep_their_rows_through_both_hops(on_all_hosts):
    on_all_hosts(beside_compute)


def graphs(me, buffer):
    x, ids, weights = batch = batch_of(buffer.rank, 40)
    layer(buffer, *batch, num_worst_tokens=200)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sums = layer(buffer, *batch, num_worst_tokens=200)
    for seed in (1, 2, 3):
        for tensor, values in zip(batch, batch_of(buffer.rank, 40, seed), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert torch.equal(sums, x * factors_of(ids, weights))


def test_a_graph_forwards_each_new_batch(on_all_hosts):
    require_real_gpu()
    on_all_hosts(graphs)


def compiled(me, buffer):
    x, ids, weights = batch = batch_of(buffer.rank, 40)
    step = torch.compile(layer, fullgraph=True, backend="aot_eager") if buffer.rank == 4 else layer
    layer(buffer, *batch)  # It connects.
    assert torch.equal(step(buffer, *batch), x * factors_of(ids, weights))


def test_a_forwarded_layer_compiles_without_a_break(on_all_hosts):
    on_all_hosts(compiled)


def gradients(me, buffer):
    x, ids, weights = batch_of(buffer.rank, 400)
    x.requires_grad_(), weights.requires_grad_()
    of_x, of_weights = torch.autograd.grad(layer(buffer, x, ids, weights)[:, :8].sum(), (x, weights))
    assert torch.equal(of_x[:, :8], factors_of(ids, weights).expand(-1, 8))
    assert torch.equal(of_weights, x[:, :8].sum(1, True).float() * (ids % LOCAL + 1) * (ids >= 0))


def test_gradients_go_back_through_both_hops_and_all_rounds(on_all_hosts):
    on_all_hosts(gradients)


@pytest.mark.parametrize(
    ("ranks", "is_mapped"), [(2, True), (8, True), (72, True), (256, True), (6, False), (256, False)]
)
def test_the_buffers_take_at_most_512_mib(ranks, is_mapped):
    pytest.importorskip("torch")
    from _tensorferry_ep import prefill_hops

    def bytes_of(name, rank, count, message_bytes, in_flight):
        shape = moe.Shape(ranks=count, experts_per_rank=1, hidden=8, top_k=1, max_tokens=1)
        sizes.append(shape._native.buffer_bytes(in_flight, message_bytes * (1 if is_mapped else 2)))
        return mock.Mock(shape=shape)

    sizes = []
    hop = prefill_hops._new_hop(bytes_of, "", 0, ranks, prefill_hops.BUFFER_BYTES, is_mapped)
    assert 256 << 20 < sizes[0] <= 512 << 20
    assert hop.shape(7168, 14336, 8, ranks, 100_000).message_bytes <= hop._message_bytes
