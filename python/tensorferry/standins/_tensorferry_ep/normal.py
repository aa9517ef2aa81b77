"""The high-throughput calls, which DeepEP names "normal", on the flat layout."""

from __future__ import annotations

import operator
from typing import Any

import torch

from _tensorferry_ep import buffer
from _tensorferry_ep.events import EventOverlap
from _tensorferry_ep.low_latency import Handle, require_matrix, routing_of
from tensorferry import moe
from tensorferry._errors import invalid
from tensorferry.moe._arrivals import ARRAYS
from tensorferry.moe._combine import biases_of
from tensorferry.moe._shape import shape_of

_MOST_TOKENS = 65536
_RANKS_PER_HOST = 8


class _NormalHandle(Handle):
    """Its routing is in the flat layout."""

    # Megatron replaces its buffer when rows grow, and gives the new one the earlier handles in the backward pass.
    owner: NormalBuffer


class NormalBuffer(buffer.BufferBase):
    _normal_exchange: moe.Exchange | None = None
    _normal_timeout = 100.0
    _message_bytes = 0

    def _members(self) -> list[int]:
        return list(range(self.group_size))

    def _hosts(self) -> int:
        """As DeepEP counts them, wherever the ranks are."""
        return 1 if self.group_size % _RANKS_PER_HOST else self.group_size // _RANKS_PER_HOST

    def _has_internode_handles(self) -> bool:
        return self._hosts() > 1

    def _most_tokens(self, hidden: int) -> int:
        """The first dispatch makes the exchange here, since it is the first call to tell the size of a row."""
        if self._normal_exchange is None:
            if self._device != "cpu" and torch.cuda.is_current_stream_capturing():
                raise invalid("the first high-throughput dispatch connects the ranks, so it cannot be captured")
            least = buffer.normal_message_bytes(hidden, buffer.NORMAL_TOKENS)
            self._message_bytes = max(self.num_nvl_bytes // self.group_size, least)
            options = {"timeout": self._normal_timeout, "nan_for_missing": True, "moe_send_buffer_mib": 0}
            exchange = self._new_exchange("normal", self._message_bytes * self.group_size, 1, **options)
            try:
                exchange.connect(self._members())
            except BaseException:
                self._exchanges.remove(exchange)
                exchange.close()
                raise
            self._normal_exchange = exchange
        one, two = (buffer.normal_message_bytes(hidden, tokens) for tokens in (1, 2))
        return max(min(1 + (self._message_bytes - one) // (two - one), _MOST_TOKENS), 1)

    # What torch.compiler.assume_constant_result sets. Calling that would import the compiler, which takes seconds.
    _most_tokens._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def _forget_normal(self) -> None:
        if self._normal_exchange is not None:
            self._exchanges.remove(self._normal_exchange)
            self._normal_exchange.close()
            self._normal_exchange = None

    def _shape(self, hidden: int, top_k: int, experts: int) -> moe.Shape:
        return shape_of(
            ranks=self.group_size,
            experts_per_rank=buffer.experts_per_rank(experts, self.group_size),
            hidden=hidden,
            top_k=top_k,
            max_tokens=self._most_tokens(operator.index(hidden)),  # The size must be a constant of a compiled graph.
            layout="flat",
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
        per_rank = buffer.experts_per_rank(num_experts, self.group_size)
        with self._beside_compute(previous_event, async_finish, used := [topk_idx]) as event:
            columns = torch.where((topk_idx >= 0) & (topk_idx < num_experts), topk_idx, num_experts).long()
            chosen = topk_idx.new_zeros((len(topk_idx), num_experts + 1), dtype=torch.uint8)
            # An expert that a token names twice counts twice, as its ids are delivered.
            chosen = chosen.scatter_add_(1, columns, chosen.new_ones(()).expand_as(columns))[:, :-1]
            in_rank = chosen.unflatten(1, (self.group_size, per_rank)).amax(-1) > 0
            rank_counts, expert_counts = (each.sum(0, dtype=torch.int32) for each in (in_rank, chosen))
            host_counts = None
            if self._hosts() > 1:
                host_counts = in_rank.unflatten(1, (-1, _RANKS_PER_HOST)).any(-1).sum(0, dtype=torch.int32)
            used += [rank_counts, host_counts, expert_counts, in_rank]
        return rank_counts, host_counts, expert_counts, in_rank, event

    def _handle_fields(self, got: moe.Arrivals, is_token_in_rank: Any) -> tuple[Any, ...]:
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
        handle: Handle | None = None,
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
    ) -> tuple[Any, Any, Any, list[int] | None, Handle | None, EventOverlap]:
        x, scales = x if isinstance(x, tuple) else (x, None)
        require_matrix("x", x)
        if handle is None and (num_tokens_per_expert is None or (topk_idx is None and is_token_in_rank is None)):
            raise invalid("a dispatch needs a handle, or the results of get_dispatch_layout")
        if handle is not None and (not isinstance(handle, _NormalHandle) or topk_idx is not None):
            raise invalid("the handle must come from a high-throughput dispatch, and takes the place of topk_idx")
        if expert_alignment < 1:
            raise invalid(f"expert_alignment is {expert_alignment}; it must be at least 1")
        options = {
            "format": "bf16" if scales is None else "opaque",
            "scales": scales,
            "sm_budget": (config or self).num_sms,
        }
        if handle is not None:
            exchange, routing = self._exchange_for(handle), handle.routing
            with self._beside_compute(previous_event, async_finish, used := [x, scales, routing._routing]) as event:
                got = exchange.dispatch(x, routing, **options)
                used += [got.rows, got.scales]
            exchange.check()
            return got.rows if scales is None else (got.rows, got.scales), None, None, None, None, event

        if topk_idx is None:  # Each rank passes for one expert.
            shape = self._shape(x.shape[1], self.group_size, self.group_size)
        else:
            require_matrix("topk_idx", topk_idx)
            shape = self._shape(x.shape[1], topk_idx.shape[1], len(num_tokens_per_expert))
        exchange = self._exchange_for(None)
        used = [x, scales, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert]
        with self._beside_compute(previous_event, async_finish, used) as event:
            ids = topk_idx
            if topk_idx is None:
                ids = torch.where(is_token_in_rank, torch.arange(self.group_size, device=x.device), -1)
            got = exchange.dispatch(x, ids, topk_weights, rows=num_worst_tokens or "exact", shape=shape, **options)
            local_ids = None if topk_idx is None else got.ids.to(topk_idx.dtype)
            counts = [] if num_worst_tokens else self._count(exchange, got, topk_idx, num_tokens_per_expert)
            made = _NormalHandle(self._handle_fields(got, is_token_in_rank))
            made.routing, made.owner = got.handle, self
            used += [*(getattr(got, name) for name in ARRAYS), got.handle._routing, local_ids, ids, *made]
        exchange.check()
        received = got.rows if scales is None else (got.rows, got.scales)
        return received, local_ids, got.weights, [count + -count % expert_alignment for count in counts], made, event

    def _exchange_for(self, handle: Handle | None) -> moe.Exchange:
        exchange = (handle.owner if isinstance(handle, _NormalHandle) else self)._normal_exchange
        if exchange is None or not (handle is None or isinstance(handle, _NormalHandle)):
            raise invalid("the handle is not from a high-throughput dispatch among the present ranks")
        return exchange

    def _count(self, exchange: moe.Exchange, got: moe.Arrivals, topk_idx: Any, tokens_per_expert: Any) -> list[int]:
        if topk_idx is not None:
            return list(got.expert_counts.tolist())
        # Without ids only the senders know the experts, so each sends every rank a row of its counts.
        counts = tokens_per_expert.to(torch.int32).view(self.group_size, -1)
        rows = torch.nn.functional.pad(counts, (0, -counts.shape[1] % 4))
        ranks = torch.arange(self.group_size, device=rows.device)[:, None]
        shape = shape_of(ranks=len(ranks), experts_per_rank=1, hidden=8, top_k=1, max_tokens=len(ranks), layout="flat")
        arrived = exchange.dispatch(rows, ranks, format="opaque", shape=shape, rows="exact").rows
        return list(arrived.sum(0)[: counts.shape[1]].tolist())

    def _normal_combine(
        self,
        x: Any,
        handle: Handle,
        topk_weights: Any = None,
        bias: Any = None,
        config: buffer.Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, EventOverlap]:
        routing, exchange = routing_of(handle), self._exchange_for(handle)
        used = [x, topk_weights, routing._routing, *biases_of(bias)]
        with self._beside_compute(previous_event, async_finish, used) as event:
            output = exchange.combine(
                x,
                routing,
                bias=tuple(each.to(x.dtype).contiguous() for each in biases_of(bias)),
                carry_weights=None if topk_weights is None else topk_weights.contiguous(),
                sm_budget=(config or self).num_sms,
            )
            sums, weights = (output, None) if topk_weights is None else output
            used += [sums, weights]
        exchange.check()
        return sums, weights, event
