"""Dispatch and combine for batches of any size.

On several hosts a token crosses to each host once. The rank that gets it there forwards it to its neighbours, and sums
their results before they cross back.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from _tensorferry_ep.prefill_hops import Hop
from _tensorferry_ep.steps import Steps
from tensorferry import moe
from tensorferry._errors import Error, ErrorCode, invalid
from tensorferry.moe._dispatch import DispatchCall, check_dispatch

_Result = TypeVar("_Result")
# The columns of what each rank tells each other ahead of a dispatch.
_TOKENS, _FOR_HOST, _FOR_RANK, _FOR_EXPERTS = range(4)
# In place of its tokens, from a rank that cannot read the answers. All ranks then go by the Bounds.
_BOUNDED = -1


class Batch(NamedTuple):
    x: Any
    scales: Any
    ids: Any
    weights: Any


class Layout(NamedTuple):
    """Where a batch's tokens go."""

    experts: int  # Those that its ids count.
    in_rank: Any  # [tokens, ranks]
    per_expert: Any


class Bounds(NamedTuple):
    """For a dispatch in which the host cannot ask the other ranks: one with `rows`, or one that is compiled."""

    tokens: int  # The most that any rank sends.
    rows: int  # The most that come to this one, or 0 to wait for their number.


class Routing(NamedTuple):
    handles: tuple[moe.Handle, ...]  # For each hop.
    row_bytes: int  # The widest rows that its rounds have room for.
    # Forwarded rows arrive in the order of their forwarders. These sort them by their sources, and back.
    order: Any = None
    inverse: Any = None

    def tensors(self) -> list[Any]:
        return [*(handle._routing for handle in self.handles), self.order, self.inverse]


class Delivery(NamedTuple):
    batch: Batch
    rank_counts: Any
    source_tokens: Any  # None if the rows were forwarded.
    expert_counts: list[int]  # Empty unless the host has waited.
    routing: Routing


def _select(rows: Any, order: Any) -> Any:
    if rows is None or order is None:
        return rows
    # PyTorch cannot index every 8-bit type.
    return rows.view(torch.uint8)[order].view(rows.dtype) if rows.itemsize == 1 else rows[order]


def _orders(counts: Any, rows: Any) -> tuple[Any, Any]:
    """`counts` is [forwarder, source host]. The rows beyond them keep their places."""
    arrived_firsts = (counts.flatten().cumsum(0).view_as(counts) - counts).T.flatten()
    ends = counts.T.flatten().cumsum(0)
    shifts = torch.nn.functional.pad(arrived_firsts - ends + counts.T.flatten(), (0, 1))
    places = torch.arange(rows, device=counts.device)
    # An output that is too small gets no rows, but its indices must stay inside it.
    order = (places + shifts[torch.searchsorted(ends, places, right=True)]).clamp(max=rows - 1)
    return order, torch.zeros_like(order).scatter(0, order, places)


def _row_bytes(x: Any, scales: Any) -> int:
    """The results come back in BF16, however narrow the tokens are."""
    scale_bytes = 0 if scales is None else scales.shape[1:].numel() * scales.itemsize
    return int(max(x.shape[1] * x.itemsize + scale_bytes, 2 * x.shape[1]))


def _keywords(scales: Any, sm_budget: int) -> dict[str, Any]:
    return {"format": "bf16" if scales is None else "opaque", "scales": scales, "sm_budget": sm_budget}


class Prefill:
    def __init__(self, hops: Sequence[Hop]) -> None:
        self.hops = hops
        self._interrupted: tuple[Callable[[Steps], object], Steps] | None = None

    def check(self) -> None:
        for hop in self.hops:
            hop.exchange.check()

    def dispatch(self, batch: Batch, layout: Layout, bounds: Bounds, sm_budget: int) -> Delivery:
        if not torch.compiler.is_compiling():  # A call that is refused must have sent nothing.
            self._check(batch, layout, bounds, sm_budget)
        return self._run(lambda steps: self._dispatch(steps, batch, layout, bounds, sm_budget))

    def repeat(self, x: Any, scales: Any, routing: Routing, sm_budget: int) -> tuple[Any, Any]:
        def repeat(steps: Steps) -> tuple[Any, Any]:
            rows, their_scales = x, scales
            for hop, handle in zip(self.hops, routing.handles, strict=True):
                got = steps.run(hop.exchange, hop.exchange.dispatch, rows, handle, **_keywords(their_scales, sm_budget))
                rows, their_scales = got.rows, got.scales
            return _select(rows, routing.order), _select(their_scales, routing.order)

        return self._run(repeat)

    def combine(self, y: Any, routing: Routing, biases: Sequence[Any], weights: Any, sm_budget: int) -> tuple[Any, Any]:
        def combine(steps: Steps, rows: Any, own_biases: Sequence[Any]) -> tuple[Any, Any]:
            rows, carried = _select(rows, routing.inverse), _select(weights, routing.inverse)
            for index in reversed(range(len(self.hops))):
                exchange, bias = self.hops[index].exchange, tuple(own_biases) if index == 0 else None
                keywords = {"bias": bias, "carry_weights": carried, "sm_budget": sm_budget}
                output = steps.run(exchange, exchange.combine, rows, routing.handles[index], **keywords)
                rows, carried = (output, None) if carried is None else output
            return rows, carried

        def combine_in_parts(steps: Steps) -> tuple[Any, Any]:
            width = routing.row_bytes // y.itemsize // 8 * 8
            parts = zip(*((part.contiguous() for part in each.split(width, 1)) for each in (y, *biases)), strict=True)
            outputs = [combine(steps, rows, own_biases) for rows, *own_biases in parts]
            return torch.cat([sums for sums, _ in outputs], 1), outputs[0][1]

        is_too_wide = y.dim() == 2 and y.shape[1] * y.itemsize > routing.row_bytes
        return self._run(combine_in_parts if is_too_wide else lambda steps: combine(steps, y, biases))

    def _check(self, batch: Batch, layout: Layout, bounds: Bounds, sm_budget: int) -> None:
        tokens, ranks = len(batch.x), math.prod(hop.ranks for hop in self.hops)
        shape = self.hops[0].shape(batch.x.shape[1], 0, batch.ids.shape[1], layout.experts, 1)
        keywords = _keywords(batch.scales, sm_budget)
        check_dispatch(DispatchCall(batch.x, batch.ids, batch.weights, rows=0, shape=shape, **keywords))
        if layout.in_rank.shape != (tokens, ranks):
            raise invalid(f"is_token_in_rank has the shape {tuple(layout.in_rank.shape)}; it must be {tokens, ranks}")
        if bounds.rows and tokens > bounds.tokens:
            limit = f"with num_worst_tokens the limit is {bounds.tokens}, which a larger num_nvl_bytes raises"
            raise Error(ErrorCode.LIMIT_EXCEEDED, f"there are {tokens} tokens; {limit}")

    def _run(self, call: Callable[[Steps], _Result], steps: Steps | None = None) -> _Result:
        """The other ranks go on with a call that Ctrl-C ended here, so the next one first takes it to its end."""
        if torch.compiler.is_compiling():
            return call(Steps())
        if interrupted := self._interrupted:
            self._interrupted = None
            self._run(*interrupted)
        steps = steps or Steps()
        try:
            return call(steps)
        except BaseException as error:
            if not isinstance(error, Error) and steps.rewind():
                self._interrupted = call, steps
            raise

    def _exchange_counts(self, steps: Steps, layout: Layout, is_bounded: bool) -> Any:
        """Gives what each rank says to this one, as [rank in the last hop, rank in the first or 0, column]."""
        last, in_rank = self.hops[-1], layout.in_rank
        tokens, ranks = in_rank.shape
        for_rank = in_rank.sum(0, dtype=torch.int32)
        for_host = for_rank
        if len(self.hops) > 1:
            for_host = in_rank.unflatten(1, (-1, last.ranks)).any(-1).sum(0, dtype=torch.int32)
            for_host = for_host.repeat_interleave(last.ranks)
        totals = torch.stack([torch.full_like(for_rank, _BOUNDED if is_bounded else tokens), for_host, for_rank], 1)
        table = torch.cat([totals, layout.per_expert.to(torch.int32).view(ranks, -1)], 1)
        table = torch.nn.functional.pad(table, (0, -table.shape[1] % 4)).view(ranks // last.ranks, last.ranks, -1)
        if len(self.hops) > 1:
            first = self.hops[0]
            table = steps.run(first.exchange, first.all_to_all, table.flatten(1)).rows[:, 0].reshape(table.shape)
        by_neighbour = table.transpose(0, 1).contiguous()
        return steps.run(last.exchange, last.all_to_all, by_neighbour.flatten(1)).rows[:, 0].reshape(by_neighbour.shape)

    def _most_tokens(self, told: Any, bounds: Bounds) -> list[int]:
        """For each hop, the most that any of its ranks sends. `told` is in NumPy, or None if it cannot be read."""
        if told is None or (told[..., _TOKENS] == _BOUNDED).any():
            return [bounds.tokens, self.hops[0].ranks * bounds.tokens][: len(self.hops)]
        return [int(told[..., _TOKENS].max()), int(told[..., _FOR_HOST].sum(1).max())][: len(self.hops)]

    def _rows(self, told: Any, bounds: Bounds) -> list[Any]:
        """For each hop, the size of this rank's output."""
        first, last = self.hops[0], self.hops[-1]
        if told is None:
            forwarded = min(first.ranks * bounds.tokens, last.ranks * bounds.rows)
            return [forwarded or "exact", bounds.rows or "exact"][-len(self.hops) :]
        return [int(told[last.exchange.rank, :, _FOR_HOST].sum()), int(told[..., _FOR_RANK].sum())][-len(self.hops) :]

    def _dispatch(self, steps: Steps, batch: Batch, layout: Layout, bounds: Bounds, sm_budget: int) -> Delivery:
        is_bounded = bounds.rows > 0 or torch.compiler.is_compiling()
        told, on_host, expert_counts = self._exchange_counts(steps, layout, is_bounded), None, []
        if not is_bounded:
            self.hops[0].exchange._synchronize()
            on_host = told.cpu().numpy()
        if not bounds.rows:
            totals = (told if on_host is None else on_host).sum((0, 1))
            expert_counts = totals[_FOR_EXPERTS:][: len(layout.per_expert) // layout.in_rank.shape[1]].tolist()

        experts, hidden = layout.experts, batch.x.shape[1]
        handles, row_bytes = [], _row_bytes(batch.x, batch.scales)
        for hop, tokens, rows in zip(
            self.hops, self._most_tokens(on_host, bounds), self._rows(on_host, bounds), strict=True
        ):
            shape = hop.shape(hidden, row_bytes, batch.ids.shape[1], experts, tokens)
            keywords = {"rows": rows, "shape": shape, **_keywords(batch.scales, sm_budget)}
            got = steps.run(hop.exchange, hop.exchange.dispatch, batch.x, batch.ids, batch.weights, **keywords)
            batch, experts = Batch(got.rows, got.scales, got.ids, got.weights), shape.experts_per_rank
            handles.append(got.handle)
        if len(self.hops) == 1:
            return Delivery(
                batch, got.rank_counts, got.source_tokens, expert_counts, Routing(tuple(handles), row_bytes)
            )
        order, inverse = _orders(told[..., _FOR_RANK], batch.ids.shape[0])
        routing = Routing(tuple(handles), row_bytes, order, inverse)
        in_order = Batch(*(_select(each, order) for each in batch))
        return Delivery(in_order, told[..., _FOR_RANK].T.flatten(), None, expert_counts, routing)
