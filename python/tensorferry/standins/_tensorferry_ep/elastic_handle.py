"""The handle of DeepEP V2."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tensorferry import moe
from tensorferry.moe._libraries import is_compiling

_NO_IDS = (0, 0, 0, 0, 0)


class Summary(NamedTuple):
    """What a dispatch hands out beside the exchange's own arrays."""

    sent_ids: Any
    received_ids: Any  # None with expansion. Otherwise a copy, since vLLM overwrites it.
    rank_ends: Any
    expert_ends: Any  # With expansion, where each expert's real rows end. Otherwise, where its padding ends.


def _summarize_with_torch(got: moe.Arrivals, ids: Any, copies_ids: bool, alignment: int) -> Summary:
    padding = -got.expert_counts % alignment
    ends = (got.expert_counts + padding).cumsum(0, dtype=torch.int32)
    return Summary(
        ids.clone() if copies_ids else ids,
        None if got.ids is None else got.ids.to(ids.dtype, copy=True),
        got.rank_counts.cumsum(0, dtype=torch.int32),
        ends - padding if got.ids is None else ends,
    )


def _id_copy(source: Any, target: Any) -> tuple[int, ...]:
    return source.data_ptr(), target.data_ptr(), source.numel(), source.itemsize == 8, target.itemsize == 8


def summarize(exchange: moe.Exchange, got: moe.Arrivals, ids: Any, copies_ids: bool, alignment: int) -> Summary:
    """One kernel does all of it, unless the compiler is there to fuse PyTorch's operations."""
    if is_compiling():
        return _summarize_with_torch(got, ids, copies_ids, alignment)
    ranks, experts, expands = got.rank_counts, got.expert_counts, got.ids is None
    summary = Summary(
        torch.empty_like(ids) if copies_ids else ids,
        None if expands else torch.empty_like(got.ids, dtype=ids.dtype),
        torch.empty_like(ranks),
        torch.empty_like(experts),
    )
    exchange._native.summarize(
        _id_copy(ids, summary.sent_ids) if copies_ids else _NO_IDS,
        _NO_IDS if expands else _id_copy(got.ids, summary.received_ids),
        (ranks.data_ptr(), summary.rank_ends.data_ptr(), len(ranks), 1, False),
        (experts.data_ptr(), summary.expert_ends.data_ptr(), len(experts), alignment, not expands),
        exchange._stream(),
    )
    return summary


class EPHandle:
    """Its public fields describe a dispatch. Combines and cached dispatches read only the routing."""

    # They describe the queues of DeepEP's kernels.
    recv_src_metadata = dst_buffer_slot_idx = token_metadata_at_forward = channel_linked_list = None

    def __init__(self, got: moe.Arrivals, summary: Summary, alignment: int, num_sms: int, is_exact: bool) -> None:
        self._routing, self._local_ids = got.handle, got.ids
        shape, counts = got.handle._shape, got.expert_counts
        self.do_expand = shape.layout == "packed"
        self.num_experts = shape.ranks * shape.experts_per_rank
        self.expert_alignment = alignment
        self.num_max_tokens_per_rank = shape.max_tokens
        self.num_sms = num_sms
        self.topk_idx = summary.sent_ids
        self.num_unaligned_recv_tokens_per_expert = counts
        self.psum_num_recv_tokens_per_scaleup_rank = summary.rank_ends
        self.psum_num_recv_tokens_per_expert = summary.expert_ends

        self.num_recv_tokens_per_expert_list = (
            [count + -count % alignment for count in counts.tolist()] if is_exact else []
        )
        self.num_expanded_tokens = self.num_recv_tokens = got.source_tokens.shape[0]
        if self.do_expand:
            self.num_recv_tokens = got.rank_counts.sum().item() if is_exact else shape.ranks * shape.max_tokens
        elif is_exact:
            self.num_expanded_tokens = sum(self.num_recv_tokens_per_expert_list)

    def _tensors(self) -> list[Any]:
        sums = self.psum_num_recv_tokens_per_scaleup_rank, self.psum_num_recv_tokens_per_expert
        return [self._routing._routing, self._local_ids, self.topk_idx, *sums]
