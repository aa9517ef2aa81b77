"""Gradients through the exchange, and torch.compile. A rank is a process, on a GPU if there is one."""

import importlib
import os

import pytest

from harness import raises
from moe_harness import LAYOUTS, PATIENCE, scenario_runner, small_shape
from tensorferry import moe
from tensorferry.testing.worker import Worker

RANKS, LOCAL, HIDDEN, TOP_K = 2, 3, 128, 3
# Inductor compiles C++ for the CPU, which takes a minute. It gets the same graphs as this one.
BACKEND = os.environ.get("TEST_COMPILE_BACKEND", "aot_eager")


class Rank:
    def __init__(self, rank, store):
        global torch
        torch = importlib.import_module("torch")
        self.rank, self.device = rank, "cuda" if torch.cuda.is_available() else "cpu"
        options = {"store": store, "device": self.device, "timeout": 3 * PATIENCE, "message_bytes": 1 << 16}
        self.exchange = moe.Exchange(rank, small_shape(), **options)
        self.exchange.connect()
        self.options = options

    def run(self, scenario, *arguments):
        scenario(self, *arguments)
        self.synchronize()
        self.exchange.check()
        return "passed"

    def compile(self, function, **options):
        """The other rank shows that a compiled one makes the same operations."""
        if self.rank:
            return function
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend=BACKEND, **options)

    def synchronize(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def random(self, seed, *sizes, dtype="float32"):
        values = torch.randn(sizes, generator=torch.Generator().manual_seed(seed))
        return values.to(self.device, getattr(torch, dtype)).requires_grad_()

    def batch(self, rank, dtype="float32", tokens=(9, 6)):
        """x, ids, weights, and the gradient of the sums."""
        count = tokens[rank]
        ids = self.random(rank, count, RANKS * LOCAL).topk(TOP_K).indices
        ids[::4, 1] = -1
        ids[::3, 2] = ids[::3, 0]
        x, of_sums = (self.random(seed + rank, count, HIDDEN, dtype=dtype) for seed in (10, 20))
        return x, ids, self.random(30 + rank, count, TOP_K), of_sums.detach()


@pytest.fixture(scope="module")
def on_all_ranks():
    with moe.StoreServer() as store:
        workers = [Worker(Rank, rank, store.address, environment={"OMP_NUM_THREADS": "1"}) for rank in range(RANKS)]

        yield from scenario_runner(workers)


def outputs_of_all(rows, matrices):
    """[row, expert, hidden]"""
    return (rows.float() @ matrices.transpose(0, 1).flatten(1)).unflatten(1, (len(matrices), HIDDEN)).tanh()


def weighted_sum(outputs, ids, weights):
    chosen = ids[..., None] == torch.arange(outputs.shape[1], device=ids.device)
    return (outputs * (chosen * weights[..., None]).sum(1)[..., None]).sum(1)


def local_experts(got, shape, matrices):
    """They work on every row, used or not."""
    outputs = outputs_of_all(got.rows.flatten(0, -2), matrices)
    if got.ids is not None:
        y = weighted_sum(outputs, got.ids.flatten(0, -2), got.weights.flatten(0, -2))
    else:
        counts = got.expert_counts
        extents = counts + -counts % shape.alignment
        if shape.layout == "expert_major":
            extents = torch.full_like(counts, got.rows.shape[1])
        experts = (torch.arange(len(outputs), device=counts.device)[:, None] >= extents.cumsum(0)).sum(1, True)
        y = weighted_sum(outputs, experts, torch.ones_like(experts))
    return y.to(got.rows.dtype).view(got.rows.shape)


def layer(exchange, shape, style, x, ids, weights, matrices):
    options = {"format": "bf16" if x.dtype == torch.bfloat16 else "opaque"}
    rows = "exact" if style == "exact rows" else None
    if style == "routed first":
        routed = exchange.route(ids, weights, shape=shape)
        got = moe.Arrivals(**vars(routed) | {"rows": exchange.dispatch(x, routed.handle, **options).rows})
    else:
        at_dispatch = None if style == "weights at combine" else weights
        got = exchange.dispatch(
            x, ids, at_dispatch, shape=shape, rows=rows, row_weights=style == "own weighting", **options
        )
    y = local_experts(got, shape, matrices)
    if style == "own weighting":
        return exchange.combine((y * got.row_weights[..., None]).to(y.dtype), got.handle, weighted=False, bias=x)
    return exchange.combine(y, got.handle, weights if style == "weights at combine" else None, bias=x)


def compare_with_dense_layer(me, run, dtype="float32", tokens=(9, 6)):
    matrices = (me.random(40, RANKS * LOCAL, HIDDEN, HIDDEN) / HIDDEN**0.5).detach().requires_grad_()
    own = slice(me.rank * LOCAL, (me.rank + 1) * LOCAL)
    batches = [me.batch(rank, dtype, tokens) for rank in range(RANKS)]
    x, ids, weights, of_sums = batches[me.rank]

    dense = [x + weighted_sum(outputs_of_all(x, matrices), ids, weights) for x, ids, weights, _ in batches]
    of_x, of_weights, of_matrices = torch.autograd.grad(
        dense, (x, weights, matrices), [each[3].float() for each in batches]
    )
    sums = run(x, ids, weights, own_matrices := matrices[own])
    found = sums, *torch.autograd.grad(sums, (x, weights, own_matrices), of_sums)
    for ours, theirs in zip(found, (dense[me.rank], of_x, of_weights, of_matrices[own]), strict=True):
        tolerance = (1e-5 if dtype == "float32" else 0.02) * float(theirs.detach().norm())
        assert (ours.float() - theirs.float()).norm() <= tolerance


def gradients(me, layout, style, dtype, is_compiled):
    shape = small_shape(layout)

    def run(*tensors):
        return layer(me.exchange, shape, style, *tensors)

    # Fresh memory then holds NaN, which must reach no gradient from an unused row.
    torch.full((1 << 18,), torch.nan, device=me.device)
    compare_with_dense_layer(me, me.compile(run) if is_compiled else run, dtype)
    compare_with_dense_layer(me, run, dtype, tokens=(0, 5))


STYLES = [(layout, style) for layout in LAYOUTS for style in ("plain", "routed first")]
STYLES += [("expert_major", "weights at combine"), ("expert_major", "own weighting"), ("packed", "own weighting")]
STYLES += [("flat", "exact rows"), ("packed", "exact rows")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("layout", "style"), STYLES)
def test_gradients_are_those_of_a_dense_layer(on_all_ranks, layout, style, dtype):
    on_all_ranks(gradients, layout, style, dtype, False)


@pytest.mark.parametrize(
    ("layout", "style"), [("expert_major", "weights at combine"), ("packed", "plain"), ("flat", "exact rows")]
)
def test_a_layer_and_its_gradients_compile_without_a_break(on_all_ranks, layout, style):
    on_all_ranks(gradients, layout, style, "bfloat16", True)


def any_number_of_tokens(me):
    shape = small_shape("rank_major")
    run = me.compile(lambda *tensors: layer(me.exchange, shape, "plain", *tensors), dynamic=True)
    compare_with_dense_layer(me, run, tokens=(7, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_with_dense_layer(me, run, tokens=(5, 8))


def test_one_compiled_graph_takes_any_number_of_tokens(on_all_ranks):
    on_all_ranks(any_number_of_tokens)


def unused_operations(me):
    x, ids, weights, _ = me.batch(me.rank, "bfloat16")

    def step(x):
        me.exchange.dispatch(x * 0, ids, format="fp8")
        got = me.exchange.send_dispatch(x, ids, weights).receive()
        me.exchange.check()
        return me.exchange.send_combine(got.rows, got.handle, out=torch.empty_like(x)).receive(), got

    with torch.no_grad():
        # The other rank would be out of step if the compiler left out the first dispatch.
        sums, got = me.compile(step)(x)
        assert torch.equal(me.exchange.combine(got.rows, got.handle), sums)
        torch.testing.assert_close(sums, (x * (weights * (ids >= 0)).sum(1, True)).bfloat16())


def test_a_compiled_graph_keeps_every_operation_and_its_handles_work_outside(on_all_ranks):
    on_all_ranks(unused_operations)


def calls_without_a_gradient(me):
    exchange, (x, ids, weights, _) = me.exchange, me.batch(me.rank, "bfloat16")
    got = exchange.dispatch(x, ids, weights)
    quantised = exchange.dispatch(x, ids, weights.detach(), format="fp8")
    scales = quantised.scales.contiguous()
    out = torch.empty_like(x)
    for output, cause in [
        (quantised.rows, "a dispatch of quantised rows"),
        (exchange.send_dispatch(x, ids).receive().rows, "a dispatch in two phases"),
        (exchange.dispatch(x, ids, out=exchange.dispatch(x.detach(), ids)).rows, "a call with `out`"),
        (exchange.send_combine(got.rows.detach(), got.handle).receive(), "a combine in two phases"),
        (exchange.combine(got.rows, got.handle, out=out), "a call with `out`"),
        (
            exchange.combine(quantised.rows, quantised.handle, format="fp8", scales=scales),
            "a combine of quantised rows",
        ),
    ]:
        with raises("INVALID_ARGUMENT", f"{cause} has no gradient"):
            (output.float().sum() + x.sum()).backward()
    assert exchange.combine(got.rows, got.handle, out=out) is out
    assert out.grad_fn.next_functions[0][0] is None, "it must not keep the graph of its earlier use"
    with raises("INVALID_ARGUMENT", "x has the type float32"):
        exchange.dispatch(x.float(), ids)
    with raises("INVALID_ARGUMENT", "ids is a NumPy array"):
        exchange.dispatch(x, ids.cpu().numpy())


def test_backward_raises_where_there_is_no_gradient(on_all_ranks):
    on_all_ranks(calls_without_a_gradient)


def replicated_layer(me):
    """Three experts, each on both ranks. The exchange is a new one, since a placement would outlast the scenario."""
    table = torch.tensor([0, 1, 2, 2, 0, 1], device=me.device)
    with moe.Exchange(me.rank, small_shape(), name="replicas", **me.options) as exchange:
        exchange.connect()
        exchange.set_placement(table, experts=LOCAL)
        x, ids, weights, of_sums = me.batch(me.rank)
        ids = torch.where(ids < 0, ids, ids % LOCAL)
        matrices = me.random(40, LOCAL, HIDDEN, HIDDEN).detach() / HIDDEN**0.5
        own = matrices[table.view(RANKS, LOCAL)[me.rank]]

        def run(x, ids, weights):
            return layer(exchange, exchange.shape, "plain", x, exchange.find_slots(ids), weights, own)

        results = me.compile(run)(x, ids, weights), weighted_sum(outputs_of_all(x, matrices), ids, weights) + x
        got, expected = ((sums, *torch.autograd.grad(sums, (x, weights), of_sums)) for sums in results)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
        load = torch.empty(LOCAL, dtype=torch.int64, device=me.device)
        exchange.read_load(load)
        assert load.tolist() == ids[ids >= 0].bincount().tolist()
        exchange.check()


def test_a_layer_with_replicas_compiles_and_has_gradients(on_all_ranks):
    on_all_ranks(replicated_layer)
