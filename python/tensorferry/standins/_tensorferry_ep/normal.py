"""The high-throughput calls, which DeepEP names "normal", on the flat layout."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from _tensorferry_ep import buffer
from _tensorferry_ep.events import EventOverlap
from _tensorferry_ep.low_latency import require_matrix
from _tensorferry_ep.prefill import Batch, Bounds, Delivery, Layout, Prefill, Routing
from _tensorferry_ep.prefill_hops import connect_hops
from tensorferry._errors import invalid
from tensorferry.moe._combine import biases_of

_MOST_TOKENS = 65536
_RANKS_PER_HOST = 8


class _NormalHandle(tuple[Any, ...]):
    """The tuple that callers know, with the routing attached."""

    routing: Routing
    # Megatron replaces its buffer when rows grow, and gives the new one the earlier handles in the backward pass.
    owner: NormalBuffer


def _checked(handle: object) -> _NormalHandle:
    if not isinstance(handle, _NormalHandle):
        raise invalid("the handle must be the very object that a high-throughput dispatch returned")
    return handle


def _counts_of_choices(ids: Any, experts: int) -> Any:
    """[tokens, experts]. An expert that a token names twice counts twice, as its ids are delivered."""
    columns = torch.where((ids >= 0) & (ids < experts), ids, experts).long()
    chosen = ids.new_zeros((len(ids), experts + 1), dtype=torch.uint8)
    return chosen.scatter_add_(1, columns, chosen.new_ones(()).expand_as(columns))[:, :-1]


class NormalBuffer(buffer.BufferBase):
    _prefill: Prefill | None = None
    _normal_timeout = 100.0

    def _members(self) -> list[int]:
        return list(range(self.group_size))

    def _hosts(self) -> int:
        """As DeepEP counts them, wherever the ranks are."""
        return 1 if self.group_size % _RANKS_PER_HOST else self.group_size // _RANKS_PER_HOST

    def _has_internode_handles(self) -> bool:
        return self._hosts() > 1

    def _most_tokens(self, hidden: int) -> int:
        """For calls that cannot ask the other ranks. It also connects them, which a compiled graph could not do."""
        if self._prefill is None:
            if self._device != "cpu" and torch.cuda.is_current_stream_capturing():
                raise invalid("the first high-throughput dispatch connects the ranks, so it cannot be captured")
            new_exchange = functools.partial(
                self._unowned_exchange, timeout=self._normal_timeout, nan_for_missing=True, moe_send_buffer_mib=0
            )
            hops = connect_hops(
                new_exchange, self.rank, self.group_size, self._members(), self._has_internode_handles()
            )
            self._exchanges += [hop.exchange for hop in hops]
            self._prefill = Prefill(hops)
        one, two = (buffer.normal_message_bytes(hidden, tokens) for tokens in (1, 2))
        hinted = 1 + (self.num_nvl_bytes // self.group_size - one) // (two - one)
        return min(max(hinted, buffer.NORMAL_TOKENS), _MOST_TOKENS)

    # What torch.compiler.assume_constant_result sets. Calling that would import the compiler, which takes seconds.
    _most_tokens._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def _forget_normal(self) -> None:
        for hop in self._prefill.hops if self._prefill else ():
            self._exchanges.remove(hop.exchange)
            hop.exchange.close()
        self._prefill = None

    def _connected_prefill(self) -> Prefill:
        if self._prefill is None:
            raise invalid("the handle is not from a high-throughput dispatch among the present ranks")
        return self._prefill

    def _tokens_in_ranks(self, chosen: Any) -> Any:
        return (
            chosen.unflatten(1, (self.group_size, buffer.experts_per_rank(chosen.shape[1], self.group_size))).amax(-1)
            > 0
        )

    def get_dispatch_layout(
        self,
        topk_idx: Any,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, EventOverlap]:
        require_matrix("topk_idx", topk_idx)
        with self._beside_compute(previous_event, async_finish, used := [topk_idx]) as event:
            chosen = _counts_of_choices(topk_idx, num_experts)
            in_rank = self._tokens_in_ranks(chosen)
            rank_counts, expert_counts = (each.sum(0, dtype=torch.int32) for each in (in_rank, chosen))
            host_counts = None
            if self._hosts() > 1:
                host_counts = in_rank.unflatten(1, (-1, _RANKS_PER_HOST)).any(-1).sum(0, dtype=torch.int32)
            used += [rank_counts, host_counts, expert_counts, in_rank]
        return rank_counts, host_counts, expert_counts, in_rank, event

    def _handle_fields(self, got: Delivery, is_token_in_rank: Any) -> tuple[Any, ...]:
        """None stands for each field that describes the queues of DeepEP's kernels."""
        ends = got.rank_counts.cumsum(0, dtype=torch.int32)
        if self._has_internode_handles():
            return is_token_in_rank, None, None, None, None, None, ends, None, None, None
        matrix = ends.new_zeros((self.group_size, self.group_size))
        matrix[:, self.rank] = ends  # DeepEP too fills this column alone.
        return matrix, None, None, got.source_tokens, is_token_in_rank, None

    def _normal_dispatch(
        self,
        x: Any,
        handle: _NormalHandle | None = None,
        num_tokens_per_rank: Any = None,
        num_tokens_per_rdma_rank: Any = None,
        is_token_in_rank: Any = None,
        num_tokens_per_expert: Any = None,
        topk_idx: Any = None,
        topk_weights: Any = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: buffer.Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, list[int] | None, _NormalHandle | None, EventOverlap]:
        x, scales = x if isinstance(x, tuple) else (x, None)
        require_matrix("x", x)
        if handle is None and (num_tokens_per_expert is None or (topk_idx is None and is_token_in_rank is None)):
            raise invalid("a dispatch needs a handle, or the results of get_dispatch_layout")
        if handle is not None and (not isinstance(handle, _NormalHandle) or topk_idx is not None):
            raise invalid("the handle must come from a high-throughput dispatch, and takes the place of topk_idx")
        if expert_alignment < 1:
            raise invalid(f"expert_alignment is {expert_alignment}; it must be at least 1")
        sm_budget = (config or self).num_sms
        if handle is not None:
            prefill, used = handle.owner._connected_prefill(), [x, scales, *handle.routing.tensors()]
            with self._beside_compute(previous_event, async_finish, used) as event:
                rows, their_scales = prefill.repeat(x, scales, handle.routing, sm_budget)
                used += [rows, their_scales]
            prefill.check()
            return rows if scales is None else (rows, their_scales), None, None, None, None, event

        if topk_idx is not None:
            require_matrix("topk_idx", topk_idx)
        experts = len(num_tokens_per_expert)
        buffer.experts_per_rank(experts, self.group_size)
        most_tokens = self._most_tokens(operator.index(x.shape[1]))  # The size must be a constant of a compiled graph.
        prefill = self._connected_prefill()
        used = [x, scales, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert]
        with self._beside_compute(previous_event, async_finish, used) as event:
            ids, in_rank = topk_idx, is_token_in_rank
            if in_rank is None:
                in_rank = self._tokens_in_ranks(_counts_of_choices(ids, experts))
            if ids is None:  # Each rank passes for one expert.
                ids, experts = torch.where(in_rank, torch.arange(self.group_size, device=x.device), -1), self.group_size
            batch, layout = Batch(x, scales, ids, topk_weights), Layout(experts, in_rank, num_tokens_per_expert)
            got = prefill.dispatch(batch, layout, Bounds(most_tokens, num_worst_tokens), sm_budget)
            local_ids = None if topk_idx is None else got.batch.ids.to(topk_idx.dtype)
            made = _NormalHandle(self._handle_fields(got, is_token_in_rank))
            made.routing, made.owner = got.routing, self
            used += [*got.batch, *got.routing.tensors(), local_ids, *made]
        prefill.check()
        received = got.batch.x if scales is None else (got.batch.x, got.batch.scales)
        counts = [count + -count % expert_alignment for count in got.expert_counts]
        return received, local_ids, got.batch.weights, counts, made, event

    def _normal_combine(
        self,
        x: Any,
        handle: _NormalHandle,
        topk_weights: Any = None,
        bias: Any = None,
        config: buffer.Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, EventOverlap]:
        prefill, routing = _checked(handle).owner._connected_prefill(), handle.routing
        require_matrix("x", x)
        used = [x, topk_weights, *routing.tensors(), *biases_of(bias)]
        with self._beside_compute(previous_event, async_finish, used) as event:
            biases = [each.to(x.dtype).contiguous() for each in biases_of(bias)]
            carried = None if topk_weights is None else topk_weights.contiguous()
            sums, weights = prefill.combine(x, routing, biases, carried, (config or self).num_sms)
            used += [sums, weights]
        prefill.check()
        return sums, weights, event
