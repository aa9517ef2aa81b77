from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

from tensorferry import _core
from tensorferry._errors import Error, ErrorCode, invalid
from tensorferry.moe._libraries import is_compiling
from tensorferry.moe._plans import READERS

# In the order of the C++ enumerations.
LAYOUTS = ("expert_major", "rank_major", "flat", "packed")
FORMATS = ("bf16", "fp8", "fp8_pow2", "fp8_ue8m0", "nvfp4", "opaque")


def number_of(what: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        raise invalid(f"{what} is {name!r}; it must be one of {', '.join(names)}")
    return names.index(name)


def natural(what: str, value: int, bits: int = 31) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if number < 0:
        raise invalid(f"{what} is {number}, which is negative")
    if number >> bits:
        raise Error(ErrorCode.LIMIT_EXCEEDED, f"{what} is {number}, which is far too large")
    return number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of an exchange. Expert e lives on rank e // experts_per_rank."""

    ranks: int  #: The most that can ever join.
    experts_per_rank: int  #: The same on every rank.
    hidden: int  #: The channels of a token.
    top_k: int  #: The experts that a token may choose.
    max_tokens: int  #: The most that one rank dispatches in one call.
    layout: str = "expert_major"  #: Of a dispatch's output: "expert_major", "rank_major", "flat" or "packed".
    alignment: int = 1  #: In the packed layout, each expert's rows start at a multiple of this.
    tokens_per_round: int = 0  #: In the flat layout, calls stream through buffers for so many. 0 means `max_tokens`.

    def __post_init__(self) -> None:
        if not is_compiling():  # There the operator that gets the shape checks it.
            _ = self.max_rows  # Refuses a shape that is out of bounds.

    def __getstate__(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @functools.cached_property
    def _native(self) -> _core.MoeShape:
        names = "ranks", "experts_per_rank", "hidden", "top_k", "max_tokens", "alignment", "tokens_per_round"
        ranks, experts, hidden, top_k, tokens, alignment, in_round = (
            natural(name, getattr(self, name)) for name in names
        )
        layout = number_of("layout", self.layout, LAYOUTS)
        return _core.MoeShape(ranks, experts, hidden, top_k, tokens, layout, alignment, in_round)

    @functools.cached_property
    def max_rows(self) -> int:
        """The most rows that a dispatch can deliver."""
        return self._native.max_rows()

    @functools.cached_property
    def _routing_bytes(self) -> int:
        return self._native.routing_bytes()

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        """Stands for the shape in a signature, since a tuple is hashed ten times as fast."""
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @property
    def _has_expert_rows(self) -> bool:
        return self.layout in ("expert_major", "packed")

    @property
    def message_bytes(self) -> int:
        """The most that one rank sends to another in one round with BF16 rows."""
        return self._native.message_bytes()

    def buffer_bytes(self, in_flight: int = 2) -> int:
        """What an exchange for this shape allocates on its device."""
        return self._native.buffer_bytes(natural("in_flight", in_flight), 0)


READERS[Shape] = (operator.attrgetter("_key"),)


def _new_shape(*values: Any) -> Shape:
    ranks, experts, hidden, top_k, tokens, layout, alignment, tokens_per_round = values
    sizes = {"ranks": ranks, "experts_per_rank": experts, "hidden": hidden, "top_k": top_k, "max_tokens": tokens}
    return Shape(**sizes, layout=layout, alignment=alignment, tokens_per_round=tokens_per_round)


_cached_shape = functools.lru_cache(maxsize=256)(_new_shape)


def shape_of(
    ranks: int,
    experts_per_rank: int,
    hidden: int,
    top_k: int,
    max_tokens: int,
    layout: str = "expert_major",
    alignment: int = 1,
    tokens_per_round: int = 0,
) -> Shape:
    """For callers that name the sizes with every call, since checking a new Shape takes microseconds."""
    make = _new_shape if is_compiling() else _cached_shape
    return make(ranks, experts_per_rank, hidden, top_k, max_tokens, layout, alignment, tokens_per_round)
