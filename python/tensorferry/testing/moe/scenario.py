"""What the MoE benchmark measures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorferry import moe
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import reference

_DECODE_TOKENS = 128
_PACKED_ALIGNMENT = 128


@dataclass(frozen=True)
class Model:
    hidden: int
    top_k: int
    experts: int
    sm_budget: int


@dataclass(frozen=True)
class Scenario:
    name: str
    ranks: int = 1
    tokens: int = _DECODE_TOKENS
    layout: str = "expert_major"
    format: str = "fp8"
    calls: str = "whole"  # Or "split", all sends and then all receives; or "streams", a stream a rank.
    rows_stay: bool = False  # Split calls bypass the buffers for own tokens, as whole calls do.
    skewed: bool = False  # The expert of rank n in popularity is picked in proportion to 1 / n.
    cold: bool = False
    # Results are in send buffers. So are the tokens of whole calls, and then both are in `format`.
    zero_copy: bool = False
    link: str = "mapped"
    has_table: bool = False  # Each dispatch first finds its slots. Expert e is in slot e, so the same rows move.

    @property
    def partitioned(self) -> bool:
        """Each rank has SMs of its own. These are the scenarios that FlashInfer can run too."""
        return self.calls == "streams" and self.layout == "rank_major"

    @property
    def returns_fp8(self) -> bool:
        return self.zero_copy and self.calls != "split" and self.format != "bf16"

    def shape(self, model: Model) -> moe.Shape:
        if model.experts % self.ranks or model.experts < model.top_k:
            raise RunFailed(f"{model.experts} experts do not suit {self.ranks} ranks and top-{model.top_k}", 2)
        return moe.Shape(
            ranks=self.ranks,
            experts_per_rank=model.experts // self.ranks,
            hidden=model.hidden,
            top_k=model.top_k,
            max_tokens=max(self.tokens, _DECODE_TOKENS),
            layout=self.layout,
            alignment=_PACKED_ALIGNMENT if self.layout == "packed" else 1,
        )

    def with_table(self) -> Scenario:
        return replace(self, name=f"{self.name}, with a table", has_table=True)

    def slot_finder(self, model: Model, exchange: moe.Exchange, ids: Any) -> Callable[[], Any]:
        """Gives what makes the ids for a dispatch."""
        if not self.has_table:
            return lambda: ids
        exchange.set_placement(range(model.experts), experts=model.experts)
        return functools.partial(exchange.find_slots, ids, out=exchange.find_slots(ids))

    def send_buffer_mib(self, model: Model) -> int:
        return -(-2 * model.hidden * self.shape(model).max_rows >> 20) if self.zero_copy else 0

    def batch(self, model: Model, rank: int) -> reference.Batch:
        random = np.random.default_rng(rank)
        batch = reference.random_batch(self.shape(model), random, self.tokens)
        if self.skewed:
            waits = random.exponential(np.arange(1, model.experts + 1), (self.tokens, model.experts))
            batch.ids[...] = waits.argsort()[:, : model.top_k]
        return batch


@dataclass(frozen=True)
class RivalTiming:
    """In seconds for all ranks."""

    pair: float
    dispatch: float
    combine: float


@dataclass(frozen=True)
class Timing:
    """In seconds for all ranks, and bytes for one."""

    name: str
    pair: float
    dispatch: float | None = None
    combine: float | None = None
    buffer_bytes: int | None = None
    dispatch_link_bytes: int | None = None
    combine_link_bytes: int | None = None
    flashinfer: RivalTiming | None = None


def link_bytes(model: Model, scenario: Scenario, ranks_per_host: int = 1) -> tuple[int, int]:
    """The mean bytes of rows that a rank sends to other hosts in a dispatch, and in a combine."""
    tokens = returns = 0
    for rank in range(scenario.ranks if scenario.ranks > 1 else 0):
        owners = scenario.batch(model, rank).ids // (model.experts // scenario.ranks)
        leaves = owners // ranks_per_host != rank // ranks_per_host
        crossings = sum(len(set(each[mask])) for each, mask in zip(owners, leaves, strict=True))
        tokens += crossings
        returns += int(leaves.sum()) if scenario.layout == "expert_major" else crossings
    channels = 2 * model.hidden if scenario.format == "bf16" else model.hidden + model.hidden // 32
    row = channels + 16 * model.top_k  # 16 bytes describe each choice.
    returned_row = channels if scenario.returns_fp8 else 2 * model.hidden
    return tokens * row // scenario.ranks, returns * returned_row // scenario.ranks
