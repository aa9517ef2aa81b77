"""The exchanges of the high-throughput mode, which share a fixed amount of memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tensorferry import moe
from tensorferry.moe._shape import shape_of

BUFFER_BYTES = 512 << 20
_GRANULARITY = 2 << 20  # Of each link's memory.
_CONTROL_BYTES = 256 << 10  # More than an exchange keeps beside a rank's own inbox.
_HEADER_BYTES = 8192  # More than a message's header and counts.
_TRAILER_BYTES = 1024  # More than a row's choices and padding.
_MOST_IN_ROUND = 65536

#: Takes a name, this rank, the number of ranks, the bytes of a message and how many may be in flight.
NewExchange = Callable[[str, int, int, int, int], moe.Exchange]


class Hop:
    """One exchange, through which a batch of any size streams in rounds."""

    def __init__(self, exchange: moe.Exchange, message_bytes: int) -> None:
        self.exchange, self.ranks, self._message_bytes = exchange, exchange.shape.ranks, message_bytes

    def shape(self, hidden: int, row_bytes: int, top_k: int, experts: int, tokens: int) -> moe.Shape:
        """For up to so many tokens. It is one of few shapes, since each new one has to be checked."""
        in_round = min((self._message_bytes - _HEADER_BYTES) // (row_bytes + _TRAILER_BYTES), _MOST_IN_ROUND)
        rounded = (
            min(1 << max(tokens - 1, 0).bit_length(), in_round) if tokens <= in_round else tokens + -tokens % in_round
        )
        return shape_of(self.ranks, experts // self.ranks, hidden, top_k, rounded, "flat", 1, in_round)

    def all_to_all(self, rows: Any) -> moe.Arrivals:
        """Sends each rank one row of int32. That from a lost rank is zeros."""
        shape = shape_of(self.ranks, 1, 8, 1, self.ranks, "rank_major")
        ids = torch.arange(self.ranks, device=rows.device)[:, None]
        return self.exchange.dispatch(rows, ids, format="opaque", shape=shape, zeroed=True)


class Topology(NamedTuple):
    ranks_per_host: int  # 0 unless each host has so many consecutive ranks.
    is_all_mapped: bool


def _find_topology(new_exchange: NewExchange, rank: int, ranks: int, members: list[int]) -> Topology:
    """By trying, as links are chosen. A host is whatever ranks map each other, which may be a whole NVLink domain."""
    message_bytes = _HEADER_BYTES + ranks * _TRAILER_BYTES
    with new_exchange("normal/trial", rank, ranks, message_bytes, 1) as trial:
        trial.connect(members)
        reports = trial.ranks()
        near = [each for each in members if each == rank or reports[each].link == "mapped"]
        first = rank - rank % len(near)
        size = len(near) if near == list(range(first, first + len(near))) else 0
        own = torch.tensor([size, near == members, 0, 0], dtype=torch.int32, device=trial.device)
        answers = Hop(trial, message_bytes).all_to_all(own.repeat(ranks, 1)).rows[:, 0].tolist()
        trial.check()
    is_regular = all(answer[0] == size for answer in answers)
    return Topology(size if is_regular else 0, all(answers[each][1] for each in members))


def _new_hop(new_exchange: NewExchange, name: str, rank: int, ranks: int, budget: int, is_mapped: bool) -> Hop:
    # A network link has an outbox too, and there one round should travel while the next is written.
    boxes = in_flight = 1 if is_mapped else 2
    link_bytes = budget // ranks // _GRANULARITY * _GRANULARITY
    message_bytes = (link_bytes - _CONTROL_BYTES) // boxes // in_flight
    return Hop(new_exchange(name, rank, ranks, message_bytes, in_flight), message_bytes)


def connect_hops(new_exchange: NewExchange, rank: int, ranks: int, members: list[int], may_forward: bool) -> list[Hop]:
    """One hop among all ranks, or else one between the hosts and then one within each.

    Between the hosts, a rank meets those that have its own place in theirs, and so the NICs of its own rail.
    """
    size, is_all_mapped = _find_topology(new_exchange, rank, ranks, members)
    plans = [("normal", rank, ranks, BUFFER_BYTES, is_all_mapped)]
    if may_forward and 1 < size < ranks:
        host, place = divmod(rank, size)
        plans = [(f"normal/place{place}", host, ranks // size, BUFFER_BYTES // 2, False)]
        plans += [(f"normal/host{host}", place, size, BUFFER_BYTES // 2, True)]
    with contextlib.ExitStack() as on_failure:
        hops = []
        for plan in plans:
            hops.append(_new_hop(new_exchange, *plan))
            on_failure.enter_context(hops[-1].exchange).connect(members if len(plans) == 1 else None)
        on_failure.pop_all()
    return hops
