"""Dispatch and combine of DeepEP V2, on the flat layout, or on the packed one with `do_expand`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from _tensorferry_ep import buffer
from _tensorferry_ep.elastic_handle import EPHandle, summarize
from _tensorferry_ep.events import EventHandle, EventOverlap
from _tensorferry_ep.low_latency import add_to_totals, require_matrix, require_totals
from _tensorferry_ep.owner import ExchangeOwner
from tensorferry import moe
from tensorferry._errors import invalid
from tensorferry.moe._arrivals import ARRAYS
from tensorferry.moe._combine import biases_of
from tensorferry.moe._shape import shape_of

_COLUMN_ALIGNMENT = 4
_MOST_ALIGNMENT = 4096


def refusing(name: str) -> Callable[..., NoReturn]:
    """A method for one of DeepEP's that has nothing to do with dispatch and combine."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise invalid(f"{name} is not supported: the stand-in has only DeepEP's dispatch and combine")

    return refuse


def _wait_for(event_before_epilogue: Any) -> None:
    """There is no epilogue, so the whole call waits."""
    if event_before_epilogue is not None:
        event_before_epilogue.current_stream_wait()


def _in_aligned_columns(scales: Any) -> Any:
    rows = scales.shape[0]
    return scales.new_empty_strided(scales.shape, (1, rows + -rows % _COLUMN_ALIGNMENT)).copy_(scales)


def _most_rows(shape: moe.Shape) -> int:
    """DeepEP rounds up where Shape.max_rows rounds down, and callers size their own arrays as it does."""
    rows = shape.ranks * shape.max_tokens
    if shape.layout == "packed":
        rows = rows * min(shape.top_k, shape.experts_per_rank) + (shape.alignment - 1) * shape.experts_per_rank
    return rows + -rows % shape.alignment


class ElasticCalls(ExchangeOwner):
    """What ElasticBuffer and EPBuffer share. Their own arguments differ in order."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None,
        sizes: tuple[int, int, int],
        timeouts: tuple[float, float],
        explicitly_destroy: bool,
        **kept: object,
    ) -> None:
        """`sizes` are the tokens, channels and top-k, `timeouts` the CPU's and the GPU's. `kept` become attributes."""
        super().__init__(group.rank(), buffer.store_of(group), explicitly_destroy)
        vars(self).update(kept)
        self.group, self.rank_idx, self.num_ranks, self.group_size = group, self.rank, group.size(), group.size()
        self.num_max_tokens_per_rank = sizes[0]
        self.num_bytes = self.get_buffer_size_hint(group, *sizes) if num_bytes is None else num_bytes
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.num_rdma_ranks, self.num_nvlink_ranks = 1, self.num_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank
        self._default_sms = buffer.BufferBase.num_sms
        if self._device != "cpu" and not kept["prefer_overlap_with_compute"]:
            self._default_sms = torch.cuda.get_device_properties(self._device).multi_processor_count
        options = {"timeout": timeouts[1], "nan_for_missing": True, "moe_send_buffer_mib": 0}
        self._exchange = self._new_exchange("deep_ep_v2", self.num_bytes, 1, **options)
        self._exchange.connect(timeout=timeouts[0])

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """FP8 saves nothing, since the results return as BF16."""
        if num_max_tokens_per_rank < 1 or hidden < 1:
            raise invalid("the buffer needs num_bytes, or num_max_tokens_per_rank and hidden")
        ranks: int = group.size()
        return ranks * buffer.normal_message_bytes(hidden, num_max_tokens_per_rank)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 0,
        sm_write_gbs: float = 0,
    ) -> int:
        """What a call takes by default. It depends on none of the arguments."""
        return self._default_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 0

    def _shape(self, ids: Any, experts: int | None, tokens: int | None, alignment: int, expands: bool) -> moe.Shape:
        require_matrix("topk_idx", ids)
        if experts is None or not (tokens or self.num_max_tokens_per_rank):
            raise invalid("a dispatch without a handle needs num_experts and num_max_tokens_per_rank")
        if not 1 <= alignment <= _MOST_ALIGNMENT:
            raise invalid(f"expert_alignment is {alignment}; it must be at least 1 and at most {_MOST_ALIGNMENT}")
        return shape_of(
            ranks=self.num_ranks,
            experts_per_rank=buffer.experts_per_rank(experts, self.num_ranks),
            hidden=8,  # The rows are opaque, and a combine has its own.
            top_k=ids.shape[1],
            max_tokens=tokens or self.num_max_tokens_per_rank,
            layout="packed" if expands else "flat",
            alignment=alignment if expands else 1,
        )

    def _dispatch(
        self,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        totals: Any,
        sizes: tuple[int | None, int | None, int | None],
        num_sms: int,
        events: tuple[Any, Any],
        is_async: bool,
        handle: EPHandle | None,
        *,
        copies_ids: bool,
        syncs: bool | None,
        expands: bool,
        zeroes_padding: bool,
        aligns_scales: bool,
    ) -> tuple[Any, Any, Any, EPHandle, EventOverlap]:
        """`sizes` are the experts, a rank's tokens and the alignment. `events` precede the call and its epilogue."""
        x, scales = x if isinstance(x, tuple) else (x, None)
        require_matrix("x", x)
        experts, tokens, alignment = sizes
        if handle is None:
            alignment = 1 if alignment is None else alignment
            shape = self._shape(topk_idx, experts, tokens, alignment, expands)
        else:
            shape = _shape_of_cached(handle, topk_idx, sizes, syncs, expands)
        require_totals(totals, shape.experts_per_rank, x)
        sm_budget = num_sms or self._default_sms
        options = {"format": "opaque", "scales": scales, "zeroed": expands and zeroes_padding, "sm_budget": sm_budget}
        wants_row_weights = expands and topk_weights is not None

        with self._beside_compute(events[0], is_async, used := [x, scales, topk_idx, topk_weights, totals]) as event:
            _wait_for(events[1])
            if handle is None:
                is_exact = syncs is None or syncs
                # The packed layout needs weights, though this combine applies none.
                weights = (
                    x.new_zeros(topk_idx.shape, dtype=torch.float32)
                    if expands and topk_weights is None
                    else topk_weights
                )
                rows: Any = "exact" if is_exact else _most_rows(shape)
                got = routed = self._exchange.dispatch(
                    x, topk_idx, weights, rows=rows, shape=shape, row_weights=wants_row_weights, **options
                )
                summary = summarize(self._exchange, got, topk_idx, copies_ids, alignment or 1)
                handle, local_ids = EPHandle(got, summary, alignment or 1, sm_budget, is_exact), summary.received_ids
            else:
                got = routed = self._exchange.dispatch(x, handle._routing, **options)
                local_ids = None if expands else handle._local_ids.to(handle.topk_idx.dtype, copy=True)
                if topk_weights is not None:
                    rows = got.rows.shape[0]
                    routed = self._exchange.route(
                        handle.topk_idx, topk_weights, rows=rows, shape=shape, row_weights=expands
                    )
            if totals is not None:
                add_to_totals(totals, handle.num_unaligned_recv_tokens_per_expert)
            their_scales = _in_aligned_columns(got.scales) if scales is not None and aligns_scales else got.scales
            used += [getattr(each, name) for each in (got, routed) for name in ARRAYS]
            used += [local_ids, their_scales, *handle._tensors()]
        self._exchange.check()
        received = got.rows if scales is None else (got.rows, their_scales)
        return received, local_ids, routed.row_weights if expands else routed.weights, handle, event

    def _combine(
        self, x: Any, handle: EPHandle, weights: Any, bias: Any, num_sms: int, events: tuple[Any, Any], is_async: bool
    ) -> tuple[Any, Any, EventOverlap]:
        _require_handle(handle)
        used = [x, weights, *biases_of(bias), *handle._tensors()]
        with self._beside_compute(events[0], is_async, used) as event:
            _wait_for(events[1])
            keywords = {
                "weighted": False,
                "bias": bias,
                "carry_weights": weights,
                "sm_budget": num_sms or handle.num_sms,
            }
            output = self._exchange.combine(x, handle._routing, **keywords)
            sums, carried = (output, None) if weights is None else output
            used += [sums, carried]
        self._exchange.check()
        return sums, carried, event


def _require_handle(handle: object) -> None:
    if not isinstance(handle, EPHandle):
        raise invalid(f"the handle must be the EPHandle that a dispatch returned, not {type(handle).__name__}")


def _shape_of_cached(
    handle: EPHandle, topk_idx: Any, sizes: tuple[int | None, ...], syncs: bool | None, expands: bool
) -> moe.Shape:
    _require_handle(handle)
    if topk_idx is not None or syncs:
        raise invalid("a dispatch with a handle takes neither topk_idx nor do_cpu_sync")
    names = "num_experts", "num_max_tokens_per_rank", "expert_alignment", "do_expand"
    for name, given in zip(names, (*sizes, bool(expands)), strict=True):
        if given is not None and given != getattr(handle, name):
            raise invalid(f"{name} is {given}, but the handle has {getattr(handle, name)}")
    return handle._routing._shape
