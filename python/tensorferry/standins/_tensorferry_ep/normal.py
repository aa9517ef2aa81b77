"""The high-throughput calls, which DeepEP names "normal", on the flat layout."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from _tensorferry_ep import buffer
from _tensorferry_ep.events import EventHandle, EventOverlap
from _tensorferry_ep.low_latency import Handle, require_matrix, routing_of, shape_of
from tensorferry import moe
from tensorferry._errors import invalid

_MOST_TOKENS = 65536
_RANKS_PER_HOST = 8


class _NormalHandle(Handle):
    ids: Any
    shape: moe.Shape
    rows: int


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

    def _normal(self, hidden: int, config: buffer.Config | None) -> moe.Exchange:
        """Made by the first dispatch, which is the first call to tell the size of a row."""
        if self._normal_exchange is None:
            if self._device != "cpu" and torch.cuda.is_current_stream_capturing():
                raise invalid("the first high-throughput dispatch connects the ranks, so it cannot be captured")
            least = buffer.normal_message_bytes(hidden, buffer.NORMAL_TOKENS)
            self._message_bytes = max(self.num_nvl_bytes // self.group_size, least)
            options = {"sm_budget": (config or self).num_sms, "timeout": self._normal_timeout, "nan_for_missing": True}
            exchange = self._new_exchange("normal", self._message_bytes * self.group_size, 1, **options)
            try:
                exchange.connect(self._members())
            except BaseException:
                self._exchanges.remove(exchange)
                exchange.close()
                raise
            self._normal_exchange = exchange
        return self._normal_exchange

    def _forget_normal(self) -> None:
        if self._normal_exchange is not None:
            self._exchanges.remove(self._normal_exchange)
            self._normal_exchange.close()
            self._normal_exchange = None

    def _shape(self, hidden: int, top_k: int, experts: int) -> moe.Shape:
        one, two = (buffer.normal_message_bytes(hidden, tokens) for tokens in (1, 2))
        return shape_of(
            ranks=self.group_size,
            experts_per_rank=buffer.experts_per_rank(experts, self.group_size),
            hidden=hidden,
            top_k=top_k,
            max_tokens=max(min(1 + (self._message_bytes - one) // (two - one), _MOST_TOKENS), 1),
            layout="flat",
        )

    @contextlib.contextmanager
    def _beside_compute(self, previous: Any, async_finish: bool, used: list[Any]) -> Iterator[EventOverlap]:
        """With async_finish the block runs on the communication stream. It adds the tensors it makes to `used`."""
        finished = EventOverlap()
        event = getattr(previous, "event", previous)
        compute = torch.cuda.current_stream() if async_finish and self._comm_stream is not None else None
        if compute is not None and event is None:
            event = EventHandle()
        with contextlib.nullcontext() if compute is None else torch.cuda.stream(self._comm_stream):
            if event is not None:
                event.current_stream_wait()
            yield finished
            finished.event = EventHandle() if async_finish else None
        for tensor in used if compute is not None else ():
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(compute)
                tensor.record_stream(self._comm_stream)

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
        exchange = self._normal(x.shape[1], config)
        used = [x, scales, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert]
        with self._beside_compute(previous_event, async_finish, used) as event:
            exchange._finish_whole_calls()
            rows: Any = num_worst_tokens or "exact"
            if isinstance(handle, _NormalHandle):
                ids, experts, rows = handle.ids, handle.shape.ranks * handle.shape.experts_per_rank, handle.rows
            elif topk_idx is not None:
                require_matrix("topk_idx", topk_idx)
                ids, experts = topk_idx, len(num_tokens_per_expert)
            else:  # Each rank passes for one expert.
                ids, experts = (
                    torch.where(is_token_in_rank, torch.arange(self.group_size, device=x.device), -1),
                    self.group_size,
                )
            shape = self._shape(x.shape[1], ids.shape[1], experts)
            format = "bf16" if scales is None else "fp8_ue8m0" if scales.dtype == torch.int32 else "fp8"
            dense_scales = None if scales is None else scales.contiguous()
            got = exchange.dispatch(x, ids, topk_weights, format=format, scales=dense_scales, rows=rows, shape=shape)
            received = got.rows if scales is None else (got.rows, got.scales)
            local_ids = None if topk_idx is None else got.ids.to(topk_idx.dtype)
            counts = [] if rows != "exact" else self._count(exchange, got, topk_idx, num_tokens_per_expert)
            used += [*(getattr(got, field.name) for field in dataclasses.fields(got)), local_ids, ids]
            used.append(got.handle._routing)
            if handle is None:
                made = _NormalHandle(self._handle_fields(got, is_token_in_rank))
                made.routing, made.ids, made.shape, made.rows = got.handle, ids.clone(), shape, len(got.rows)
                used += [*made, made.ids]
        exchange.check()
        if handle is not None:
            return received, None, None, None, None, event
        return received, local_ids, got.weights, [count + -count % expert_alignment for count in counts], made, event

    def _count(self, exchange: moe.Exchange, got: moe.Arrivals, topk_idx: Any, tokens_per_expert: Any) -> list[int]:
        if topk_idx is not None:
            return list(got.expert_counts.tolist())
        # Without ids only the senders know the experts, so each sends every rank a row of its counts.
        counts = tokens_per_expert.to(torch.int32).view(self.group_size, -1)
        rows = torch.nn.functional.pad(counts, (0, -counts.shape[1] % 4)).contiguous().view(torch.bfloat16)
        ranks = torch.arange(self.group_size, device=rows.device)[:, None]
        shape = dataclasses.replace(exchange.shape, hidden=rows.shape[1], max_tokens=self.group_size, layout="flat")
        arrived = exchange.dispatch(rows, ranks, shape=shape, rows="exact").rows
        return list(arrived.view(torch.int32).sum(0)[: counts.shape[1]].tolist())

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
        routing = routing_of(handle)
        if not isinstance(handle, _NormalHandle) or (exchange := self._normal_exchange) is None:
            raise invalid("the handle is not from a high-throughput dispatch among the present ranks")
        biases = [each for each in (bias if isinstance(bias, tuple) else (bias,)) if each is not None]
        if topk_weights is not None and (
            topk_weights.dtype != torch.float32 or topk_weights.shape[:-1] != x.shape[:-1]
        ):
            raise invalid("topk_weights must be float32, with a row for each of x")
        if any(each.shape != (len(handle.ids), x.shape[-1]) for each in biases):
            raise invalid(f"a bias must have the shape of the result, [{len(handle.ids)}, {x.shape[-1]}]")
        with self._beside_compute(previous_event, async_finish, used := [x, topk_weights, *biases]) as event:
            exchange._finish_whole_calls()
            sums = exchange.combine(x, routing)
            if biases:
                sums = sum((each.detach() for each in biases), sums.float()).bfloat16()
            weights = None if topk_weights is None else _combine_weights(exchange, routing, topk_weights)
            used += [sums, weights, routing._routing]
        exchange.check()
        return sums, weights, event


def _combine_weights(exchange: moe.Exchange, routing: moe.Handle, weights: Any) -> Any:
    """Three BF16 parts hold a float exactly, and only one rank has a part in each weight."""
    top_k, parts = weights.shape[1], []
    for _ in range(3):
        parts.append(weights.bfloat16())
        weights = weights - parts[-1]
    sums = exchange.combine(torch.nn.functional.pad(torch.cat(parts, 1), (0, -3 * top_k % 8)), routing).float()
    return sums[:, :top_k] + sums[:, top_k : 2 * top_k] + sums[:, 2 * top_k : 3 * top_k]
