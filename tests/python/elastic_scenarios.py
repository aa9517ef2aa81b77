"""DeepEP V2, called as the engines call it. test_ep_standins.py runs each scenario in its ranks' processes."""

from unittest import mock

from harness import raises

RANKS, LOCAL, HIDDEN, TOP_K, TOKENS = 3, 4, 512, 4, 16
EXPERTS = RANKS * LOCAL


def sent_by_all(me, seed):
    """x, the local ids or -1, and the weights of every rank's tokens."""
    import torch

    x, ids, weights = map(torch.cat, zip(*(me.batch(seed, rank) for rank in range(RANKS)), strict=True))
    return x, torch.where(ids // LOCAL == me.rank, ids % LOCAL, -1), weights


def weighted_experts(me, rows, local_ids, weights):
    return (rows * (weights * (local_ids + me.rank * LOCAL + 1) * (local_ids >= 0)).sum(1, True)).bfloat16()


def vllm_with_two_live_handles_and_a_changing_capacity(me):
    import torch

    buffer = me.elastic_buffer(
        use_fp8_dispatch=False, prefer_overlap_with_compute=False, allow_multiple_reduction=False
    )
    assert buffer.num_max_tokens_per_rank == TOKENS
    assert buffer.get_theoretical_num_sms(num_experts=EXPERTS, num_topk=TOP_K) > 0
    live = []
    for seed, capacity in ((20, TOKENS), (21, 4)):
        x, ids, weights = batch = me.batch(seed, tokens=capacity - me.rank)
        rows, local_ids, local_weights, handle, event = buffer.dispatch(
            x=x,
            topk_idx=ids,
            topk_weights=weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=capacity,
            do_expand=False,
            do_cpu_sync=False,
            async_with_compute_stream=False,
        )
        count = int(handle.psum_num_recv_tokens_per_scaleup_rank[-1])
        assert (len(rows), local_ids.dtype, event.event) == (RANKS * capacity, torch.int64, None)
        assert (local_ids >= 0).any(1).tolist() == [row < count for row in range(len(rows))]
        assert handle.num_recv_tokens_per_expert_list == []
        live.append((batch, weighted_experts(me, rows, local_ids, local_weights), handle))
        local_ids.fill_(7)
    for is_async, (batch, y, handle) in enumerate(live):
        keywords = {"async_with_compute_stream": bool(is_async), "allocate_on_comm_stream": bool(is_async)}
        sums, no_weights, event = buffer.combine(x=y, handle=handle, topk_weights=None, **keywords)
        assert (no_weights, event.event is not None) == (None, is_async)
        with event:
            pass
        me.check(sums, batch)
    buffer.destroy()


def sglang_with_expanded_rows_and_aligned_scales(me):
    import torch

    buffer = me.elastic_buffer(use_fp8_dispatch=True, allow_hybrid_mode=False, sl_idx=0)
    x, ids, weights = batch = me.batch(22)
    all_x, all_ids, all_weights = sent_by_all(me, 22)
    chosen = [(all_ids == expert).any(1) for expert in range(LOCAL)]
    counts = [int(each.sum()) for each in chosen]
    padded = [count + -count % 8 for count in counts]
    for syncs in (True, False):
        (rows, scales), no_ids, row_weights, handle, _ = buffer.dispatch(
            (x.to(torch.float8_e4m3fn), x[:, :4].float().T.contiguous().T),
            topk_idx=ids,
            topk_weights=weights,
            num_experts=EXPERTS,
            num_max_tokens_per_rank=TOKENS,
            expert_alignment=8,
            num_sms=0,
            use_tma_aligned_col_major_sf=True,
            do_cpu_sync=syncs,
            do_expand=True,
            do_zero_padding=True,
        )
        assert len(rows) == len(row_weights) == (sum(padded) if syncs else RANKS * TOKENS * LOCAL + 32)
        assert (no_ids, scales.stride()) == (None, (1, len(rows)))
        assert handle.num_recv_tokens_per_expert_list == (padded if syncs else [])
        assert handle.num_recv_tokens == (int((all_ids >= 0).any(1).sum()) if syncs else RANKS * TOKENS)
        y = torch.full((len(rows), HIDDEN), torch.nan, dtype=torch.bfloat16, device=me.device)
        for expert, end in enumerate(handle.psum_num_recv_tokens_per_expert.tolist()):
            own, sent = slice(sum(padded[:expert]), end), all_x[chosen[expert]]
            assert torch.equal(rows[own].float(), sent.to(torch.float8_e4m3fn).float())
            assert torch.equal(scales[own], sent[:, :4].float())
            assert not rows[end : sum(padded[: expert + 1])].float().any()
            torch.testing.assert_close(row_weights[own], (all_weights * (all_ids == expert)).sum(1)[chosen[expert]])
            y[own] = sent * row_weights[own, None] * (me.rank * LOCAL + expert + 1)
        me.check(buffer.combine(y, handle=handle, topk_weights=None)[0], batch, rtol=0.02)
    buffer.destroy()


def megatron_forward_and_backward_with_cached_handles(me):
    import deep_ep
    import torch

    group, sizes = (
        torch.distributed.group.WORLD,
        {"num_max_tokens_per_rank": TOKENS, "hidden": HIDDEN, "num_topk": TOP_K},
    )
    size = deep_ep.ElasticBuffer.get_buffer_size_hint(group, **sizes)
    buffer = deep_ep.ElasticBuffer(group, num_bytes=size, **sizes, deterministic=True)
    assert (buffer.group, buffer.num_bytes) == (group, size)

    def finished(call, *arguments, **keywords):
        keywords |= {
            "previous_event": buffer.capture(),
            "async_with_compute_stream": True,
            "allocate_on_comm_stream": True,
        }
        *results, event = call(*arguments, **keywords)
        event.current_stream_wait()
        return results

    layers = []
    totals = torch.zeros(LOCAL, dtype=torch.int32, device=me.device)
    for seed in (23, 24):
        x, ids, weights = batch = me.batch(seed)
        rows, local_ids, local_weights, handle = finished(
            buffer.dispatch, x, ids, weights, totals, num_experts=EXPERTS, expert_alignment=4, num_sms=8
        )
        counts = [int((sent_by_all(me, seed)[1] == expert).sum()) for expert in range(LOCAL)]
        padded = torch.tensor([count + -count % 4 for count in counts])
        assert (handle.num_sms, handle.num_recv_tokens_per_expert_list) == (8, padded.tolist())
        assert handle.psum_num_recv_tokens_per_expert.tolist() == padded.cumsum(0).tolist()
        me.check(
            finished(buffer.combine, weighted_experts(me, rows, local_ids, local_weights), handle=handle)[0], batch
        )
        layers.append((batch, rows, local_ids, local_weights, handle))
    assert totals.sum() == sum((sent_by_all(me, seed)[1] >= 0).sum() for seed in (23, 24))

    for (x, ids, weights), rows, local_ids, local_weights, handle in reversed(layers):
        again, same_ids, no_weights, same = finished(buffer.dispatch, 2 * x, handle=handle, num_sms=handle.num_sms)
        assert (torch.equal(again, 2 * rows), torch.equal(same_ids, local_ids), no_weights, same) == (
            1,
            1,
            None,
            handle,
        )
        assert torch.equal(finished(buffer.dispatch, x, None, 2 * weights, handle=handle)[2], 2 * local_weights)
        sums, returned = finished(buffer.combine, 0 * rows, handle=handle, topk_weights=local_weights, bias=(x, x))
        assert torch.equal(sums, 2 * x)
        assert torch.equal(returned, weights * (ids >= 0))
    buffer.barrier(with_cpu_sync=True)


def a_deferred_epilogue_of_ep_buffer(me):
    import deep_ep_v25

    buffer = me.elastic_buffer(deep_ep_v25.EPBuffer)
    x, ids, weights = batch = me.batch(25)
    deferred = {"async_with_compute_stream": True, "defer_epilogue": True}
    *arrived, handle = buffer.dispatch(x, ids, weights, num_experts=EXPERTS, **deferred).current_stream_wait()
    sums, _ = buffer.combine(weighted_experts(me, *arrived), handle, **deferred).wait()
    me.check(sums, batch)
    with raises("INVALID_ARGUMENT", "defer_epilogue needs async_with_compute_stream"):
        buffer.combine(arrived[0], handle, defer_epilogue=True)
    buffer.destroy()


def mistakes_are_named_and_the_next_call_works(me):
    import deep_ep

    buffer = me.elastic_buffer()
    x, ids, weights = batch = me.batch(26)
    rows, local_ids, local_weights, handle, _ = buffer.dispatch(x, ids, weights, num_experts=EXPERTS)
    for call, cause in [
        (lambda: buffer.dispatch(x, ids), "needs num_experts"),
        (lambda: buffer.dispatch(x, num_experts=EXPERTS), "topk_idx must be a tensor"),
        (lambda: buffer.dispatch(x, ids, num_experts=EXPERTS + 1), "cannot be shared equally"),
        (lambda: buffer.dispatch(x, ids, num_experts=EXPERTS, expert_alignment=0), "expert_alignment is 0"),
        (lambda: buffer.dispatch(x, ids, num_experts=EXPERTS, num_max_tokens_per_rank=999), "exchange was made for"),
        (lambda: buffer.dispatch(x[:, :4].contiguous(), ids, num_experts=EXPERTS), "not a multiple of 16"),
        (lambda: buffer.dispatch(x, ids, handle=handle), "neither topk_idx nor do_cpu_sync"),
        (lambda: buffer.dispatch(x, handle=handle, do_expand=True), "do_expand is True, but the handle has False"),
        (lambda: buffer.combine(rows, (handle,)), "the EPHandle that a dispatch returned"),
        (lambda: deep_ep.ElasticBuffer(buffer.group), "needs num_bytes, or"),
        (lambda: me.elastic_buffer(num_cpu_bytes=1), "num_cpu_bytes is for Engram"),
        (lambda: me.elastic_buffer(deep_ep.EPBuffer, lb_allocation_plan_or_num_bytes=1), "redundant experts"),
    ]:
        with raises("INVALID_ARGUMENT|LIMIT_EXCEEDED", cause):
            call()
    me.check(buffer.combine(weighted_experts(me, rows, local_ids, local_weights), handle)[0], batch)
    buffer.destroy()


def one_kernel_makes_a_handle_as_pytorchs_operations_would(me):
    import torch

    buffer, module = me.elastic_buffer(), "_tensorferry_ep.elastic_handle"
    x, ids, weights = me.batch(30)

    def handed_out(expands):
        options = {"num_experts": EXPERTS, "expert_alignment": 8, "do_expand": expands}
        _, local_ids, _, handle, _ = buffer.dispatch(x, ids, weights, **options)
        sums = handle.psum_num_recv_tokens_per_scaleup_rank, handle.psum_num_recv_tokens_per_expert
        return local_ids, handle.topk_idx, *sums

    for expands in (False, True):
        with mock.patch(f"{module}._summarize_with_torch", side_effect=AssertionError("took several kernels")):
            fused = handed_out(expands)
        with mock.patch(f"{module}.is_compiling", return_value=True):
            torch.testing.assert_close(fused, handed_out(expands))
    buffer.destroy()


ALL = (
    vllm_with_two_live_handles_and_a_changing_capacity,
    sglang_with_expanded_rows_and_aligned_scales,
    megatron_forward_and_backward_with_cached_handles,
    a_deferred_epilogue_of_ep_buffer,
    mistakes_are_named_and_the_next_call_works,
    one_kernel_makes_a_handle_as_pytorchs_operations_would,
)
