"""Rows and sums against the reference. No rank waits for a later launch here, so compute-sanitizer can run these."""

import dataclasses
import functools

import numpy as np
import pytest

from buffers import MIB
from harness import raises
from moe_harness import FORMATS, LAYOUTS, small_shape
from tensorferry import moe
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import reference

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@every_layout
def test_every_format(lockstep, layout):
    group = lockstep(small_shape(layout, ranks=3, hidden=640))
    for format in FORMATS:
        group.run_rounds(group.new_batches(batch_sizes=(0, 1, 5, 9), ragged=True), format)


@pytest.mark.parametrize("layout", ["expert_major", "packed"])
def test_the_whole_gpu_and_own_rows_that_stay(lockstep, layout):
    group = lockstep(small_shape(layout, ranks=3, hidden=256, max_tokens=48), sm_budget=0)
    for format, rows_stay in (("fp8", False), ("fp8", True), ("bf16", True)):
        group.run_rounds(group.new_batches(ragged=True), format, rows_stay=rows_stay)


@every_layout
def test_whole_calls_which_bypass_the_buffers(lockstep, layout):
    group = lockstep(small_shape(layout, ranks=1, experts_per_rank=7, hidden=384, max_tokens=70))
    (rank,) = group.ranks
    for format in FORMATS:
        batches = group.new_batches(ragged=True)
        arrivals = group.keep(rank.dispatch(*group.upload(batches[0]), format=format))
        (y,) = group.check_arrivals([arrivals], batches, format)
        group.check_sums([rank.combine(y, arrivals.handle)], batches)


@every_layout
@pytest.mark.parametrize(
    ("ranks", "experts_per_rank", "hidden", "top_k", "max_tokens"),
    [
        (1, 1, 8, 1, 1),
        (6, 3, 2880, 4, 5),
        (2, 16, 1024, 22, 30),
        (3, 8, 3584, 16, 4),
        (2, 17, 16384, 32, 2),
        (2, 1024, 8, 8, 40),
        (2, 1, 136, 2, 700),
    ],
)
def test_shapes(lockstep, layout, ranks, experts_per_rank, hidden, top_k, max_tokens):
    sizes = {"experts_per_rank": experts_per_rank, "hidden": hidden, "top_k": top_k, "max_tokens": max_tokens}
    group = lockstep(small_shape(layout, ranks=ranks, **sizes))
    group.run_rounds(group.new_batches(ragged=True), "bf16" if hidden % 128 else "fp8_ue8m0")


def test_every_top_k(lockstep):
    group = lockstep(small_shape(experts_per_rank=16, hidden=8, top_k=32), message_bytes=MIB)
    for top_k in range(1, 33):
        group.shape = small_shape(LAYOUTS[top_k % 4], experts_per_rank=16, hidden=8, top_k=top_k)
        group.run_rounds(group.new_batches(ragged=True), shape=group.shape)


@pytest.mark.parametrize("layout", ["flat", "packed"])
def test_a_prefill_of_8192_tokens(lockstep, layout):
    lockstep(small_shape(layout, hidden=16, top_k=2, max_tokens=8192)).run_rounds()


@every_layout
def test_no_tokens_and_all_to_one_expert(lockstep, layout):
    group = lockstep(small_shape(layout))
    group.run_rounds(group.new_batches(batch_sizes=(0,)))
    for expert in (-1, 4):
        group.run_rounds(
            [batch._replace(ids=np.full_like(batch.ids, expert, np.int32)) for batch in group.new_batches()]
        )


@every_layout
def test_two_exchanges_in_flight(lockstep, layout):
    group = lockstep(small_shape(layout))
    for _ in range(6):  # Far enough to wrap the counters.
        first, second = group.new_batches(), group.new_batches()
        sent = group.send_dispatch(first), group.send_dispatch(second)
        later, earlier = group.receive(sent[1]), group.receive(sent[0])
        answers = group.check_arrivals(earlier, first), group.check_arrivals(later, second)
        returned = group.send_combine(answers[1], later), group.send_combine(answers[0], earlier)
        group.check_sums(group.receive(returned[0]), second)
        group.check_sums(group.receive(returned[1]), first)


def spoil(device, arrays):
    for array in arrays:
        device.write(array, np.ones_like(device.read(array)))


@pytest.mark.parametrize("form", ["bf16", "quantised here", "fp8 already"])
@every_layout
def test_every_input_may_change_after_its_send(lockstep, layout, form):
    group = lockstep(small_shape(layout), in_flight=1)
    format = "bf16" if form == "bf16" else "fp8"
    batches, sent = group.new_batches(ragged=True), []
    for rank, (x, ids, weights) in zip(group.ranks, batches, strict=True):
        x, *scales = reference.quantize(x, format) if form == "fp8 already" else [x]
        inputs = group.upload([x, ids, weights, *scales])
        sent.append(rank.send_dispatch(*inputs[:3], format=format, scales=inputs[3] if scales else None))
        spoil(group.device, inputs)
    arrivals = group.receive(group.keep(sent))
    answers = group.check_arrivals(arrivals, batches, format)
    returned = group.send_combine(answers, arrivals)
    spoil(group.device, answers)
    group.check_sums(group.receive(returned), batches)


@pytest.mark.parametrize(("tokens", "rows_stay"), [(9, False), (700, True)])
def test_the_weights_of_a_combine_may_change_after_its_send_and_hold_for_it_alone(lockstep, tokens, rows_stay):
    group = lockstep(small_shape(hidden=8, max_tokens=tokens))
    batches = group.new_batches(ragged=True)
    arrivals = group.dispatch(batches)
    answers = group.check_arrivals(arrivals, batches)
    reweighted = [batch._replace(weights=1 - batch.weights) for batch in batches]
    weights = group.upload([batch.weights for batch in reweighted])
    calls = zip(group.ranks, answers, arrivals, weights, strict=True)
    sent = group.keep([rank.send_combine(y, got.handle, own, rows_stay=rows_stay) for rank, y, got, own in calls])
    spoil(group.device, weights)
    group.check_sums(group.receive(sent), reweighted)
    group.finish(arrivals, batches)


@every_layout
def test_counts_agree_with_what_is_delivered_when_an_expert_is_named_twice(lockstep, layout):
    group = lockstep(small_shape(layout))
    batches = [batch._replace(ids=np.tile([1, 1, 1], (9, 1))) for batch in group.new_batches()]
    arrivals = group.dispatch(batches)
    counts = group.device.read(arrivals[0].expert_counts).tolist()
    if arrivals[0].ids is None:
        assert counts == [0, 18, 0]
    else:
        assert counts == [0, (group.device.read(arrivals[0].ids) == 1).sum(), 0] == [0, 54, 0]
    group.finish(arrivals, batches)


@pytest.mark.parametrize("format", FORMATS[1:])
@every_layout
def test_rows_that_are_fp8_already(lockstep, layout, format):
    group = lockstep(small_shape(layout, hidden=2176))
    batches, sent = group.new_batches(), []
    for rank, (x, ids, weights) in zip(group.ranks, batches, strict=True):
        rows, scales, *choices = group.upload([*reference.quantize(x, format), ids, weights])
        sent.append(rank.send_dispatch(rows, *choices, format=format, scales=scales, rows_stay=rank.rank == 1))
    group.finish(group.receive(group.keep(sent)), batches, format)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_quantising_every_finite_value(lockstep, format):
    import torch

    finite = np.flatnonzero(np.isfinite(reference.from_bf16(np.arange(1 << 16)))).astype(np.uint16)
    neighbours = [finite, np.roll(finite, 77), finite.reshape(-1, 128, 10).swapaxes(1, 2).ravel(), finite * 0]
    x = np.concatenate(neighbours).reshape(-1, 1280)
    group = lockstep(small_shape("flat", ranks=1, hidden=1280, top_k=1, max_tokens=len(x)))
    batch = reference.Batch(x, np.zeros((len(x), 1), np.int32), np.ones((len(x), 1), np.float32))
    group.check_arrivals(group.dispatch([batch], format=format), [batch], format)

    # The reference's own rounding, against PyTorch's.
    groups = torch.from_numpy(reference.from_bf16(x)).view(len(x), -1, 128)
    multipliers = torch.tensor(448.0) / groups.abs().amax(-1, keepdim=True).clamp_min(1e-4)
    theirs = (groups * multipliers).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    np.testing.assert_array_equal(reference.quantize(x, "fp8")[0], theirs.flatten(1))


@pytest.mark.parametrize("layout", ["flat", "packed"])
def test_an_output_of_exactly_the_rows_that_come(lockstep, layout):
    group = lockstep(small_shape(layout, ranks=1))
    if isinstance(group.device.stream, int):
        pytest.skip("the fake driver's arrays have no current stream to wait for")
    batches = group.new_batches(ragged=True)
    arrivals = group.ranks[0].dispatch(*group.upload(batches[0]), rows="exact")
    delivery = reference.Delivery(group.shape, 0, {0: batches[0]})
    assert 0 <= len(arrivals.rows) - (delivery.places[-1] + 1) < group.shape.alignment
    group.finish([arrivals], batches)


def test_results_narrower_than_the_tokens_and_a_handle_used_twice(lockstep):
    group = lockstep(small_shape())
    batches = group.new_batches()
    arrivals = group.dispatch(batches)
    answers = group.check_arrivals(arrivals, batches)
    for width in (128, 24):
        narrow = group.upload([np.ascontiguousarray(group.device.read(y)[..., :width]) for y in answers])
        cut = [batch._replace(x=batch.x[:, :width]) for batch in batches]
        group.check_sums(group.receive(group.send_combine(narrow, arrivals)), cut)


def test_sums_may_overwrite_the_results(lockstep):
    group = lockstep(small_shape("flat", ranks=1, max_tokens=40))
    batches = group.new_batches()
    batches[0].ids[:5] = -1  # So that rows move.
    arrivals = group.dispatch(batches)
    (y,) = group.check_arrivals(arrivals, batches)
    group.check_sums([group.ranks[0].combine(y, arrivals[0].handle, out=y)], batches)


@pytest.mark.parametrize("shared", ["rows", "scales"])
def test_arrivals_may_overwrite_the_tokens(lockstep, shared):
    group = lockstep(small_shape("flat", ranks=1, max_tokens=40))
    batches = group.new_batches()
    batches[0].ids[:5] = -1  # So that rows move.
    rows, scales, ids, weights = group.upload([*reference.quantize(batches[0].x, "fp8"), *batches[0][1:]])
    call = functools.partial(group.ranks[0].dispatch, rows, ids, weights, format="fp8", scales=scales)
    out = dataclasses.replace(group.keep(call()), **{shared: {"rows": rows, "scales": scales}[shared]})
    originals = reference.quantize(batches[0].x, "fp8")
    for _ in range(5):  # The fake driver varies the order of its blocks.
        for array, values in zip((rows, scales), originals, strict=True):
            group.device.write(array, values)
        group.check_arrivals([group.keep(call(out=out))], batches, "fp8")


def test_the_check_sees_one_wrong_bit(lockstep):
    group = lockstep(small_shape())
    batches = group.new_batches()
    arrivals = group.dispatch(batches)
    batches[1].x[3, 100] ^= 1
    with pytest.raises(RunFailed, match="rows has"):
        group.check_arrivals(arrivals, batches)


def test_buffers_grow_with_ranks_and_top_k_but_not_with_experts():
    decode = moe.Shape(ranks=8, experts_per_rank=32, hidden=7168, top_k=8, max_tokens=128)
    assert decode.buffer_bytes() == 240 * MIB
    assert dataclasses.replace(decode, experts_per_rank=1024).buffer_bytes() == 240 * MIB
    assert dataclasses.replace(decode, layout="rank_major").buffer_bytes() == 32 * MIB
    assert moe.Shape(ranks=8, experts_per_rank=56, hidden=5120, top_k=8, max_tokens=2048).buffer_bytes() < 2600 * MIB
    with raises("LIMIT_EXCEEDED", "ranks is 257"):
        dataclasses.replace(decode, ranks=257)
