"""The low-latency calls, on the expert-major layout."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from _tensorferry_ep.buffer import DROPPED, BufferBase
from _tensorferry_ep.events import EventHandle, EventOverlap
from tensorferry import _core, moe
from tensorferry._errors import Error, ErrorCode, invalid
from tensorferry.moe._combine import CombineCall, CombinePlan
from tensorferry.moe._dispatch import DispatchCall, DispatchPlan
from tensorferry.moe._libraries import is_traced
from tensorferry.moe._plans import Plans
from tensorferry.moe._shape import shape_of

Hook = Callable[[], None] | None
_SMS_BESIDE_BLACKWELL_GEMM = 32  # SGLang leaves so many to a combine that takes `src_signals`.


class Handle(tuple[Any, ...]):
    """The tuple that callers know, with the routing attached."""

    routing: moe.Handle


def routing_of(handle: object) -> moe.Handle:
    if not isinstance(handle, Handle):
        raise invalid("the handle must be the very object that a dispatch returned")
    return handle.routing


def require_matrix(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.dim() != 2:
        raise invalid(f"{name} must be a tensor with two dimensions")


class LowLatencyBuffer(BufferBase):
    _low_latency_exchange: moe.Exchange | None = None
    _reads_masks = True
    _combine_buffer: Any = None  # The latest that was handed out.
    _plain_buffer: Any = None  # Stands in for a send buffer that is too small.

    @property
    def _low_latency(self) -> moe.Exchange:
        if self._low_latency_exchange is None:
            raise invalid("the buffer has no memory for the low-latency mode")
        return self._low_latency_exchange

    def _split_experts(self, num_experts: int | None) -> tuple[int, int]:
        """Gives the ranks of the layout, and the experts of each."""
        raise NotImplementedError

    def _make_handle(self, *fields: object) -> Handle:
        return Handle(fields)

    def _finish(self, pending: moe.Pending[Any] | None, totals: Any = None, counts: Any = None) -> None:
        if pending is not None:
            pending.receive()
        if not self._reads_masks:  # The caller would take a sum that lacks a rank for the whole.
            self._low_latency.check()
        if totals is not None:
            add_to_totals(totals, counts)

    def low_latency_dispatch(
        self,
        x: Any,
        topk_idx: Any,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int | None = None,
        cumulative_local_expert_recv_stats: Any = None,
        dispatch_wait_recv_cost_stats: Any = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: Any = None,
    ) -> tuple[Any, Any, Handle, EventOverlap, Hook]:
        exchange, (ranks, experts) = self._low_latency, self._split_experts(num_experts)
        _refuse_both(async_finish, return_recv_hook)
        tokens, totals = num_max_dispatch_tokens_per_rank, cumulative_local_expert_recv_stats
        scale = x_global_scale if use_nvfp4 else None
        call = x, topk_idx, scale, totals, tokens, ranks, experts, use_fp8, round_scale, use_ue8m0, use_nvfp4
        sent: Any
        if is_traced(x):
            run = exchange.send_dispatch if return_recv_hook else exchange.dispatch
            sent = run(x, topk_idx, **_dispatch_options(*call))
        else:
            plan, inputs = _dispatch_plan(*call), (x, None, topk_idx, None, scale)
            sent = plan.send(exchange, inputs, None, False) if return_recv_hook else plan.run(exchange, inputs, None)
        got, handle, event, hook = self._end_dispatch(sent, totals, async_finish, return_recv_hook)
        received = _as_fp4_operands(got) if use_nvfp4 else (got.rows, got.scales) if use_fp8 else got.rows
        return received, got.expert_counts, handle, event, hook

    def low_latency_dispatch_fp4(
        self,
        x: Any,
        scales: Any,
        topk_idx: Any,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int | None = None,
        per_token_scale: Any = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = True,
    ) -> tuple[tuple[Any, Any, Any], Any, Handle, EventOverlap, Hook]:
        """For rows that are NVFP4 already."""
        for name, tensor in {"x": x, "scales": scales, "topk_idx": topk_idx}.items():
            require_matrix(name, tensor)
        options = {"format": "opaque", "scales": scales, "tiled_scales": swizzle_scales}
        if per_token_scale is not None:
            if per_token_scale.shape not in ((len(x),), (len(x), 1)):
                raise invalid(f"per_token_scale has the shape {list(per_token_scale.shape)}, but x has {len(x)} tokens")
            # It travels as the weight of each expert's row. A row adds those of the choices that name its expert.
            repeats = (topk_idx[:, :, None] == topk_idx[:, None, :]).tril(-1).any(-1)
            options |= {"weights": torch.where(repeats, 0, per_token_scale.view(-1, 1)), "row_weights": True}
        exchange, hidden = self._low_latency, 2 * x.shape[1] * x.itemsize
        _refuse_both(async_finish, return_recv_hook)
        shape = shape_of(*self._split_experts(num_experts), hidden, topk_idx.shape[1], num_max_dispatch_tokens_per_rank)
        sent = (exchange.send_dispatch if return_recv_hook else exchange.dispatch)(x, topk_idx, shape=shape, **options)
        got, handle, event, hook = self._end_dispatch(sent, None, async_finish, return_recv_hook)
        rows, their_scales = _as_fp4_operands(got) if swizzle_scales else (got.rows, got.scales)
        return (rows, their_scales, got.row_weights), got.expert_counts, handle, event, hook

    def _end_dispatch(
        self, sent: Any, totals: Any, async_finish: bool, return_recv_hook: bool
    ) -> tuple[moe.Arrivals, Handle, EventOverlap, Hook]:
        """`sent` is the arrivals or, for a hook, their Pending."""
        got = sent.output if return_recv_hook else sent
        shape, counts = got.handle._shape, got.expert_counts
        handle = self._make_handle(got.source_tokens, got.ranges, shape.max_tokens, shape.hidden)
        handle.routing = got.handle
        if return_recv_hook:
            return got, handle, EventOverlap(), lambda: self._finish(sent, totals, counts)
        self._finish(None, totals, counts)
        return got, handle, EventOverlap(EventHandle() if async_finish else None), None

    def low_latency_combine(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Any = None,
        combine_wait_recv_cost_stats: Any = None,
        *,
        overlap: bool = False,
        src_signals: Any = None,
        src_signal_expect_value: int = 0,
        packed_recv_count: Any = None,  # The routing holds the counts.
        comp_signal: Any = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 3,
    ) -> tuple[Any, EventOverlap, Hook]:
        exchange, routing = self._low_latency, routing_of(handle)
        _refuse_both(async_finish, return_recv_hook)
        if topk_idx.shape != topk_weights.shape:
            raise invalid(f"topk_idx has the shape {list(topk_idx.shape)}, but topk_weights {list(topk_weights.shape)}")
        if zero_copy:
            if self._combine_buffer is None or self._combine_buffer.shape != x.shape:
                raise invalid("zero_copy needs the results in the next combine buffer, and x of the same shape")
            x = self._combine_buffer
        options: dict[str, Any] = {}
        if overlap and src_signals is not None:
            options = {
                "signals": moe.Signals(src_signals, src_signal_expect_value),
                "sm_budget": _SMS_BESIDE_BLACKWELL_GEMM,
            }
        elif overlap and comp_signal is not None:
            options = {"signals": moe.Signals(comp_signal, threshold, block_m), "sm_budget": num_sms}
        elif overlap:
            raise invalid("overlap needs src_signals or comp_signal")
        sent: Any
        if options or is_traced(x, topk_weights, routing._weights_to_differentiate):
            run = exchange.send_combine if return_recv_hook else exchange.combine
            sent = run(x, routing, topk_weights, out=out, **options)
        else:
            dispatch, inputs = exchange._progress_of(routing), (x, routing, topk_weights, None, None, None, ())
            plan = _combine_plan(x, routing, topk_weights, out)
            if return_recv_hook:
                sent = plan.send(exchange, dispatch, inputs, out, False)
            else:
                sent = plan.run(exchange, dispatch, inputs, out)
        if return_recv_hook:
            return sent.output, EventOverlap(), lambda: self._finish(sent)
        self._finish(None)
        return sent, EventOverlap(EventHandle() if async_finish else None), None

    def _next_combine_buffer(self, handle: Handle) -> Any:
        sizes = (*handle[0].shape, handle[3])
        try:
            self._combine_buffer = self._low_latency.send_buffer(sizes, torch.bfloat16)
        except Error as error:
            if error.code is not ErrorCode.LIMIT_EXCEEDED:
                raise
            if self._plain_buffer is None or self._plain_buffer.shape != sizes:
                warnings.warn(f"zero_copy will copy the results: {error}", RuntimeWarning, stacklevel=3)
                self._plain_buffer = self._lasting_tensor(sizes, torch.bfloat16)
            # Detached, or what a caller writes with gradients would mark it for good.
            self._combine_buffer = self._plain_buffer.detach()
        return self._combine_buffer

    def _update_mask(self, rank: int, mask: bool) -> None:
        (self._low_latency.mask if mask else self._low_latency.unmask)(rank)

    def _clean_mask(self, timeout: float) -> None:
        """A link that was dropped is made again, which its far end must do too. A dead rank stays masked."""
        exchange = self._low_latency
        exchange.receive_all()
        self._synchronize()
        exchange.unmask(self._ranks_in(moe.RankState.ACTIVE, moe.RankState.MASKED))  # This also hears who has gone.
        self._synchronize()
        try:
            exchange.connect(self._ranks_in(*DROPPED), timeout=timeout)
        except Error as error:
            if error.code is not ErrorCode.TIMEOUT:
                raise
            warnings.warn(f"a rank stays masked: {error}", RuntimeWarning, stacklevel=3)

    def _ranks_in(self, *states: moe.RankState) -> list[int]:
        return [rank for rank, report in enumerate(self._low_latency.ranks()) if report.state in states]

    def _synchronize(self) -> None:
        """PyTorch's own wait does not end at Ctrl-C."""
        if self._device != "cpu":
            _core.drain_stream(torch.device(self._device).index, torch.cuda.current_stream(self._device).cuda_stream)


def _dispatch_options(
    x: Any,
    ids: Any,
    global_scale: Any,
    totals: Any,
    tokens: int,
    ranks: int,
    experts: int,
    use_fp8: bool,
    round_scale: bool,
    use_ue8m0: bool,
    use_nvfp4: bool,
) -> dict[str, Any]:
    """Checks the arguments of low_latency_dispatch(), and gives the keywords of Exchange.dispatch()."""
    require_matrix("x", x)
    if use_fp8 and use_ue8m0 and not round_scale:
        raise invalid("use_ue8m0 needs round_scale")
    if use_nvfp4 and (use_fp8 or global_scale is None):
        raise invalid("use_nvfp4 needs x_global_scale and use_fp8=False")
    require_matrix("topk_idx", ids)
    require_totals(totals, experts, x)
    shape = shape_of(ranks, experts, x.shape[1], ids.shape[1], tokens)
    if use_nvfp4:
        return {"shape": shape, "format": "nvfp4", "global_scale": global_scale, "tiled_scales": True}
    format = "bf16" if not use_fp8 else "fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"
    return {"shape": shape, "format": format}


def _plan_dispatch(x: Any, ids: Any, *others: Any) -> DispatchPlan:
    options = _dispatch_options(x, ids, *others)
    call = DispatchCall(x, ids, None, scales=None, rows=None, rank_counts=False, **options)
    return DispatchPlan(call, options["shape"])


def _plan_combine(y: Any, routing: moe.Handle, weights: Any, out: Any) -> CombinePlan:
    return CombinePlan(CombineCall(y, routing, weights, None, None, True, None, None, 0), out)


# An engine makes these calls in every layer, so their plans are found by the caller's own arguments.
_dispatch_plan = Plans(_plan_dispatch).find
_combine_plan = Plans(_plan_combine).find


def _as_fp4_operands(arrivals: moe.Arrivals) -> tuple[Any, Any]:
    """With the axes in the order that FlashInfer's grouped product takes, the experts last."""
    return arrivals.rows.permute(1, 2, 0), arrivals.scales.permute(3, 4, 1, 5, 2, 0)


def require_totals(totals: Any, experts: int, x: Any) -> None:
    if totals is not None and (totals.shape, totals.dtype, totals.device) != ((experts,), torch.int32, x.device):
        raise invalid(f"cumulative_local_expert_recv_stats must be {experts} int32 values beside x")


def add_to_totals(totals: Any, counts: Any) -> None:
    # Inference mode is the one that can write a tensor from any mode, but a compiled graph cannot enter it.
    with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else torch.inference_mode():
        totals.add_(counts)


def _refuse_both(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise invalid("async_finish and return_recv_hook exclude each other")
