"""What each rank of test_nccl_ep.py runs. `me` is a nccl_ep_rank.Rank."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_array_equal

from nccl_ep_rank import E4M3, UNWRITTEN, ep
from tensorferry.testing.moe import reference

Recipe = ep.DispatchQuantizationRecipe


def row_axes(shape):
    if shape.layout == "expert_major":
        return shape.experts_per_rank, shape.ranks * shape.max_tokens
    return (shape.ranks, shape.max_tokens) if shape.layout == "rank_major" else (shape.max_rows,)


def by_row(tensor):
    values = tensor.read()
    return values.reshape(-1, values.shape[-1])


def placed(delivery, axes, values, filler=0):
    rows = np.full((math.prod(axes), *values.shape[1:]), filler, values.dtype)
    rows[delivery.places] = values
    return rows.reshape(*axes, *values.shape[1:])


def outputs_for(me, shape, axes, id_type=np.int32):
    fields = {"tokens": me.empty((*axes, shape.hidden), np.uint16)}
    if shape.layout in ("rank_major", "flat"):
        fields["topk_idx"] = me.empty((*axes, shape.top_k), id_type)
        fields["topk_weights"] = me.empty((*axes, shape.top_k), np.float32)
    elif shape.layout == "packed":
        fields["topk_weights"] = me.empty(axes, np.float32)
    return ep.DispatchOutputs(**fields)


def check_choices(outputs, delivery, first_expert=0):
    axes = outputs.tokens.sizes[:-1]
    ids = np.where(delivery.ids < 0, -1, delivery.ids + first_expert)
    assert_array_equal(outputs.topk_idx.read(), placed(delivery, axes, ids, -1))
    assert_array_equal(outputs.topk_weights.read(), placed(delivery, axes, delivery.weights))


def check_combine(me, handle, shape, case, axes, hosts=None, kind="bfloat16", send_only=0):
    summing = reference.Summing(kind, weighted=shape.layout != "packed")
    results = me.upload(placed(case.delivery, axes, summing.results(case.delivery.answers)))
    expected = reference.combined(shape, case.batch, hosts or range(me.ranks), summing)
    sums = me.empty(expected.shape, expected.dtype)
    outputs = ep.CombineOutputs(tokens=sums, topk_weights=case.weights if shape.layout == "expert_major" else None)
    config = ep.CombineConfig(send_only=send_only)
    handle.combine(ep.CombineInputs(tokens=results), outputs, config=config, stream=me.stream)
    handle.complete(stream=me.stream)
    assert_array_equal(sums.read(), expected)


def run_round(me, handle, shape, case, hosts=None):
    outputs = outputs_for(me, shape, row_axes(shape))
    handle.update(case.ids, stream=me.stream)
    handle.dispatch(ep.DispatchInputs(tokens=case.x, topk_weights=case.weights), outputs, stream=me.stream)
    assert_array_equal(by_row(outputs.tokens)[case.delivery.places], case.delivery.x)
    check_combine(me, handle, shape, case, row_axes(shape), hosts)


def tensorrt_llm(me, model):
    assert str(ep.get_lib_version()) == "0.2.0"
    shape = me.shape("rank_major")
    axes, width = row_axes(shape), shape.hidden // {"bf16": 1, "fp8": 2, "nvfp4": 4}[model]
    group = me.group(shape, max_recv_tokens_per_rank=math.prod(axes))
    outputs = ep.DispatchOutputs(
        tokens=me.empty((*axes, width), np.uint16),
        topk_idx=me.empty((*axes, shape.top_k), np.int32),
        topk_weights=me.empty((*axes, shape.top_k), np.float32),
        scales=me.empty((*axes, shape.hidden // 16), np.uint8) if model == "nvfp4" else None,
    )
    info = ep.LayoutInfo(src_rank_counters=me.empty(me.ranks, np.int32))
    info._lowpp.recv_topk_idx_kind = ep.ExpertIdKind.GLOBAL
    config = ep.DispatchConfig(quantization_recipe=Recipe.FWD if model == "nvfp4" else Recipe.NONE)
    handle = None
    for seed in range(2):
        case = me.case(shape, seed)
        ids, delivery = me.upload(case.batch.ids.astype(np.int32)), case.delivery
        if handle is None:
            handle = me.handle(group, shape, ids)
        else:
            handle.update(ids, stream=me.stream)
        scales = me.upload(case.batch.x[:, -shape.hidden // 16 :].astype(np.uint8)) if outputs.scales else None
        inputs = ep.DispatchInputs(tokens=me.upload(case.batch.x[:, :width]), topk_weights=case.weights, scales=scales)
        handle.dispatch(inputs, outputs, layout_info=info, config=config, stream=me.stream)
        assert_array_equal(by_row(outputs.tokens)[delivery.places], delivery.x[:, :width])
        assert_array_equal(info.src_rank_counters.read(), delivery.rank_counts)
        check_choices(outputs, delivery, me.rank * shape.experts_per_rank)
        if scales:
            assert_array_equal(by_row(outputs.scales)[delivery.places], delivery.x[:, -shape.hidden // 16 :] & 255)

        results, sums = me.upload(placed(delivery, axes, delivery.answers)), me.empty(case.x.sizes, np.uint16)
        # The first has a window beside its address, as TensorRT-LLM's has, and the second only a window.
        window = {"window": SimpleNamespace(handle=results.data - 64), "window_offset": 64}
        windowed = ep.Tensor(0 if seed else results.data, dtype=results.datatype, shape=results.sizes, **window)
        handle.combine(ep.CombineInputs(tokens=windowed), ep.CombineOutputs(tokens=sums), stream=me.stream)
        assert_array_equal(sums.read(), reference.combined(shape, case.batch, range(me.ranks)))


def replayed_dispatch(me):
    shape = me.shape("rank_major", top_k=1, max_tokens=16)
    ids, outputs = me.upload(np.zeros((16, 1), np.int32)), outputs_for(me, shape, row_axes(shape))
    inputs = ep.DispatchInputs(
        tokens=me.upload(np.full((16, shape.hidden), me.rank, np.uint16)),
        topk_weights=me.upload(np.ones((16, 1), np.float32)),
    )
    handle = me.handle(me.group(shape), shape, ids)
    info = ep.LayoutInfo(recv_topk_idx_kind=ep.ExpertIdKind.GLOBAL)

    def step():
        handle.update(ids, stream=me.stream)
        handle.dispatch(inputs, outputs, layout_info=info, stream=me.stream)

    step()
    replay = me.capture(step)
    for distance in (0, 1, 2, 0):
        ids.write(np.full((16, 1), (me.rank + distance) % me.ranks * shape.experts_per_rank))
        replay()
        received = by_row(outputs.topk_idx)[:, 0]
        assert_array_equal(received[received >= 0], [me.rank * shape.experts_per_rank] * 16)
        assert (by_row(outputs.tokens)[received >= 0] == (me.rank - distance) % me.ranks).all()


def low_latency(me, layout, format, send_only):
    shape = me.shape(layout)
    axes, case = row_axes(shape), me.case(shape, send_only)
    delivery = case.delivery
    handle = me.handle(me.group(shape, rdma_buffer_size=send_only << 20), shape, case.ids)
    outputs, expected = outputs_for(me, shape, axes), delivery.x
    if format != "bf16":
        expected, scales = reference.quantize(delivery.x, format)
        outputs = ep.DispatchOutputs(
            tokens=me.empty((*axes, shape.hidden), np.uint8, E4M3),
            scales=me.empty((*axes, shape.hidden // 128), np.float32),
        )
    info = ep.LayoutInfo(expert_counters=me.empty(shape.experts_per_rank, np.int32))
    recipe = Recipe.NONE if format == "bf16" else Recipe.DS_FP8E3M4
    config = ep.DispatchConfig(send_only=send_only, round_scales=format == "fp8_pow2", quantization_recipe=recipe)
    inputs = ep.DispatchInputs(tokens=case.x, topk_weights=case.weights if layout == "rank_major" else None)
    handle.dispatch(inputs, outputs, layout_info=info, config=config, stream=me.stream)
    if send_only:
        assert (outputs.tokens.read().view(np.uint8) == UNWRITTEN).all()
        with me.refused("InvalidUsage", "needs its ncclEpComplete"):
            handle.destroy()
    handle.complete(stream=me.stream)
    assert_array_equal(by_row(outputs.tokens)[delivery.places], expected)
    assert_array_equal(info.expert_counters.read(), delivery.expert_counts)
    if outputs.scales:
        assert_array_equal(by_row(outputs.scales)[delivery.places], scales)
    if outputs.topk_idx:
        check_choices(outputs, delivery)
    check_combine(me, handle, shape, case, axes, kind="float16" if send_only else "bfloat16", send_only=send_only)


def full_buffers(me, layout):
    """Every token goes to every expert, with the widest row and the largest top-k."""
    shape = me.shape(layout, experts_per_rank=4, top_k=32, max_tokens=5, hidden=72)
    case = me.case(shape, 0, tokens=(5, 5, 5))
    run_round(me, me.handle(me.group(shape), shape, case.ids), shape, case)


def growing(me):
    """An expert-major handle enlarges the buffers, and an earlier handle goes on with a new dispatch."""
    shapes = me.shape("rank_major"), me.shape("expert_major")
    group, cases, handles = me.group(shapes[0]), [me.case(shape, 0) for shape in shapes], []
    for shape, case in zip(shapes, cases, strict=True):
        handles.append(me.handle(group, shape, case.ids))
        run_round(me, handles[-1], shape, case)
    run_round(me, handles[0], shapes[0], cases[0])


def high_throughput(me, layout, is_exact):
    shape = me.shape(layout)
    case, counter = me.case(shape, is_exact), np.int64 if is_exact else np.int32
    delivery, is_packed = case.delivery, layout == "packed"
    group = me.group(shape, max_recv_tokens_per_rank=0 if is_exact else 64, max_token_bytes=4 * shape.hidden)
    info = ep.LayoutInfo(
        expert_counters=me.empty(shape.experts_per_rank, counter),
        expert_offsets=me.empty(shape.experts_per_rank, counter) if is_packed else None,
        recv_total_counter=me.empty(1, counter),
        recv_topk_idx_kind=ep.ExpertIdKind.GLOBAL if is_exact else ep.ExpertIdKind.AUTO,
    )
    handle = me.handle(group, shape, case.ids, layout_info=info)
    case.ids.write(np.zeros_like(case.batch.ids))  # The handle has its own copy.
    padded = delivery.expert_counts + -delivery.expert_counts % shape.alignment
    total = int(padded.sum()) if is_packed else len(delivery.places)
    assert_array_equal(info.expert_counters.read(), padded)
    assert info.recv_total_counter.read() == total

    axes = (total if is_exact else 64,)
    outputs = outputs_for(me, shape, axes, np.int64)
    handle.dispatch(ep.DispatchInputs(tokens=case.x, topk_weights=case.weights), outputs, stream=me.stream)
    assert_array_equal(outputs.tokens.read()[:total], placed(delivery, (total,), delivery.x))
    if is_packed:
        assert_array_equal(info.expert_offsets.read(), padded.cumsum() - padded)
        assert_array_equal(outputs.topk_weights.read()[:total], placed(delivery, (total,), delivery.row_weights))
    else:
        check_choices(outputs, delivery, me.rank * shape.experts_per_rank * is_exact)
    check_combine(me, handle, shape, case, axes, kind="float32" if is_exact else "bfloat16")

    # Backward: quantised gradients take the places of the tokens, and the weights return to where they came from.
    inputs = ep.DispatchInputs(tokens=me.upload(~case.batch.x), scales=me.upload(case.batch.x[:, :8]))
    arrived = ep.DispatchOutputs(
        tokens=me.empty(outputs.tokens.sizes, np.uint16), scales=me.empty((*axes, 8), np.uint16)
    )
    config = ep.DispatchConfig(pass_direction=ep.PassDir.BWD, quantization_recipe=Recipe.FWD)
    handle.dispatch(inputs, arrived, config=config, stream=me.stream)
    assert_array_equal(arrived.tokens.read()[:total], placed(delivery, (total,), ~delivery.x))
    assert_array_equal(arrived.scales.read()[:total], placed(delivery, (total,), delivery.x[:, :8]))
    results = me.upload(placed(delivery, axes, delivery.answers))
    sums = ep.CombineOutputs(
        tokens=me.empty(case.x.sizes, np.uint16), topk_weights=me.empty(case.ids.sizes, np.float32)
    )
    inputs = ep.CombineInputs(tokens=results, topk_weights=outputs.topk_weights)
    handle.combine(inputs, sums, config=ep.CombineConfig(pass_direction=ep.PassDir.BWD), stream=me.stream)
    summing = reference.Summing(weighted=not is_packed)
    assert_array_equal(sums.tokens.read(), reference.combined(shape, case.batch, range(me.ranks), summing))
    assert_array_equal(sums.topk_weights.read(), case.batch.weights)


def overflow(me):
    shape = me.shape("flat")
    case, info = me.case(shape, 0, tokens=(6, 6, 6)), ep.LayoutInfo(recv_total_counter=me.empty(1, np.int32))
    handle = me.handle(me.group(shape, max_recv_tokens_per_rank=6), shape, case.ids, layout_info=info)
    assert info.recv_total_counter.read() == 0
    for _ in range(2):
        with me.refused("InvalidArgument", "can no longer be used: .*more rows than its output holds"):
            handle.update(case.ids, stream=me.stream)


def callers_memory(me):
    shape, calls = me.shape("flat"), []

    @ep.AllocFn
    def allocate(address, size, context):
        address[0] = me.empty(size, np.uint8).data
        calls.append((address[0], context))
        return 0

    @ep.FreeFn
    def free(address, context):
        calls.append((address, context))
        return 0

    functions = [ctypes.cast(each, ctypes.c_void_p).value for each in (allocate, free)]
    group = me.group(shape, alloc=ep.AllocConfig(alloc_fn=functions[0], free_fn=functions[1], context=7))
    case, size, address = me.case(shape, 0), ctypes.c_size_t(), ctypes.c_void_p()
    me.c("ncclEpHandleMemSize", group.ptr, ep.Layout.FLAT, None, ctypes.byref(size), -1)
    too_small, enough = me.empty(size.value - 1, np.uint8), me.empty(size.value, np.uint8)
    with me.refused("InvalidArgument", f"handle_mem must .* have {size.value}"):
        me.c("ncclEpInitHandle", ctypes.byref(address), group.ptr, ep.Layout.FLAT, None, -1, too_small.ptr)
    for memory in (enough.ptr, None):
        assert calls == []
        me.c("ncclEpInitHandle", ctypes.byref(address), group.ptr, ep.Layout.FLAT, None, -1, memory)
        handle = ep.Handle(address.value)
        with me.refused("InvalidUsage", "needs an ncclEpUpdateHandle"):
            handle.dispatch(ep.DispatchInputs(), ep.DispatchOutputs(), stream=me.stream)
        run_round(me, handle, shape, case)
        handle.destroy()
    assert calls == [(calls[0][0], 7)] * 2


def masks(me):
    shape, last = me.shape("rank_major"), me.ranks - 1
    group, words = me.group(shape, enable_mask=True, timeout_ns=3 * 10**9), me.empty(me.ranks, np.int32)
    everyone, others = list(range(me.ranks)), list(range(last))
    cases = {len(hosts): me.case(shape, 0, sources=hosts) for hosts in (everyone, others)}
    handle = me.handle(group, shape, cases[last].ids)

    def state():
        me.c("ncclEpMaskQuery", group.ptr, words.data, me.stream)
        active, error = list(np.flatnonzero(words.read())), ctypes.c_int()
        me.c("ncclEpGetAsyncError", group.ptr, ctypes.byref(error))
        return active, error.value

    def keep(ranks):
        me.c("ncclEpMaskUpdate", group.ptr, (ctypes.c_int * me.ranks)(*(each in ranks for each in everyone)), me.stream)

    def run_among(hosts):
        me.barrier()
        if me.rank in hosts:
            run_round(me, handle, shape, cases[len(hosts)], hosts)

    assert state() == (everyone, 0)
    with me.refused("InvalidArgument", "cannot mask itself"):
        keep([])
    side = others if me.rank in others else [last]
    keep(side)
    run_among(others)
    assert state() == (side, 0)
    keep(everyone)
    run_among(others)  # The last rank is silent, so the others drop it.
    if me.rank in others:
        assert state() == (others, 1)
        with me.refused("InvalidUsage", f"cannot unmask rank {last}"):
            keep(everyone)
    me.c("ncclEpMaskClean", group.ptr, me.stream)
    assert state()[0] == everyone and (state()[1] or me.rank == last)
    me.c("ncclEpErrorClear", group.ptr)
    run_among(everyone)
    assert state() == (everyone, 0)


def lost_rank_without_masks(me):
    shape = me.shape("rank_major", top_k=9)
    group, case = me.group(shape), me.case(shape, 0, tokens=(2, 2, 2))
    handle = me.handle(group, shape, case.ids)
    if me.rank == 0:
        group.destroy()
    me.barrier()
    outputs = outputs_for(me, shape, row_axes(shape))
    with me.refused(*(("InvalidUsage", "is closed") if me.rank == 0 else ("RemoteError", "rank 0 is masked"))):
        for _ in range(2):
            handle.dispatch(ep.DispatchInputs(tokens=case.x, topk_weights=case.weights), outputs, stream=me.stream)
            me.synchronize()


def bad_groups(me):
    low, high = me.shape("rank_major"), me.shape("flat")
    for shape, changes, cause in (
        (low, {"num_experts": 10}, "num_experts is not a multiple"),
        (low, {"algorithm": 7}, "algorithm has no value 7"),
        (low, {"max_token_bytes": 0}, "max_token_bytes is 0"),
        (low, {"alloc": ep.AllocConfig(alloc_fn=1)}, "both alloc_fn and free_fn"),
        (high, {"enable_mask": True}, "enable_mask is only for"),
        (high, {"overflow_policy": ep.OverflowPolicy.DROP}, "does not support .*OVERFLOW_DROP"),
    ):
        with me.refused("InvalidArgument", cause):
            me.group(shape, **changes)
    with me.refused(*(("InvalidArgument", "num_topk is 99") if me.rank == 1 else ("RemoteError", r"rank \d failed"))):
        me.group(low, num_topk=99 if me.rank == 1 else 0)
    with me.refused("InvalidArgument|RemoteError", r"max_tokens=|rank \d failed"):
        me.group(low, max_dispatch_tokens_per_rank=1 + me.rank)


def bad_calls(me):
    """None of them sends anything, so the group works afterwards."""
    shape = me.shape("rank_major")
    axes, group, case = row_axes(shape), me.group(shape), me.case(shape, 0, tokens=(4, 4, 4))
    handle, good = me.handle(group, shape, case.ids), outputs_for(me, shape, row_axes(shape))

    def like(tensor, shift=0, **changes):
        return ep.Tensor(tensor.data + shift, **{"dtype": tensor.datatype, "shape": tensor.sizes} | changes)

    def dispatch(inputs=(), outputs=(), **options):
        inputs = ep.DispatchInputs(**{"tokens": case.x, "topk_weights": case.weights} | dict(inputs))
        outputs = ep.DispatchOutputs(**{"tokens": good.tokens} | dict(outputs))
        handle.dispatch(inputs, outputs, stream=me.stream, **options)

    def combine(inputs=(), outputs=(), **options):
        inputs = ep.CombineInputs(**{"tokens": good.tokens} | dict(inputs))
        handle.combine(inputs, ep.CombineOutputs(**{"tokens": case.x} | dict(outputs)), stream=me.stream, **options)

    with me.refused("InvalidUsage", "has had no dispatch"):
        combine()
    with me.refused("InvalidUsage", "without enable_mask"):
        me.c("ncclEpErrorClear", group.ptr)
    dispatch()
    unmarked, first_release = ep.DispatchConfig(), ep.DispatchConfig(quantization_recipe=9)
    unmarked._lowpp.magic, first_release._lowpp.size = 0, 20
    forwarding, nvfp4 = ep.DispatchConfig(quantization_recipe=Recipe.FWD), ep.CombineConfig(quantization_recipe=1)
    for cause, call in {
        "config has a wrong size or magic": lambda: dispatch(config=unmarked),
        "quant_recipe has no value 9": lambda: dispatch(config=ep.DispatchConfig(quantization_recipe=9)),
        "inputs.tokens is needed": lambda: dispatch({"tokens": None}),
        "inputs.topk_weights is needed": lambda: dispatch({"topk_weights": None}),
        "inputs.scales is needed": lambda: dispatch(config=forwarding),
        "inputs.scales must be null": lambda: dispatch({"scales": case.x}),
        "max_token_bytes is 1024": lambda: dispatch({"scales": case.x}, config=forwarding),
        r"inputs.tokens is \[3, 512\], but must be \[4, any": lambda: dispatch(
            {"tokens": like(case.x, shape=(3, 512))}
        ),
        "inputs.tokens must start at": lambda: dispatch({"tokens": like(case.x, 2)}),
        "inputs.tokens is not on the group's GPU": lambda: dispatch({"tokens": like(case.x, -case.x.data)}),
        "datatype has no value 13": lambda: dispatch({"tokens": like(case.x, dtype=13)}),
        "outputs.tokens has 2 axes": lambda: dispatch(outputs={"tokens": case.x}),
        "outputs.topk_idx has the datatype 7": lambda: dispatch(outputs={"topk_idx": good.topk_weights}),
        "expert_offsets must be null": lambda: dispatch(layout_info=ep.LayoutInfo(expert_offsets=case.ids)),
        "does not support .*NVFP4": lambda: combine(config=nvfp4),
        "outputs.topk_weights must be null": lambda: combine(outputs={"topk_weights": case.weights}),
        "inputs.tokens has the datatype 1": lambda: combine({"tokens": like(good.tokens, dtype=1, shape=(*axes, 512))}),
        "more rows than": lambda: handle.update(like(case.ids, shape=(7, 1)), stream=me.stream),
        "the width of topk_idx is 4": lambda: handle.update(like(case.ids, shape=(3, 4)), stream=me.stream),
        "layout must be EXPERT_MAJOR or RANK_MAJOR": lambda: me.handle(group, me.shape("flat"), case.ids),
        "dispatch_output_per_expert_alignment": lambda: me.handle(group, me.shape("packed"), case.ids),
    }.items():
        with me.refused("InvalidArgument", cause):
            call()
    dispatch(config=first_release)
    run_round(me, handle, shape, case)
