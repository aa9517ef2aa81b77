"""Turns the arguments of the placement table's calls into native ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tensorferry._errors import invalid
from tensorferry.moe._libraries import library_of
from tensorferry.moe._shape import natural

if TYPE_CHECKING:
    from tensorferry.moe._exchange import Exchange


def set_placement(exchange: Exchange, table: Any, experts: int) -> None:
    try:
        held = np.array(table.tolist() if hasattr(table, "tolist") else table)
    except ValueError:
        raise invalid("the placement's layers differ in length") from None
    ranks, per_rank = exchange.shape.ranks, exchange.shape.experts_per_rank
    if held.ndim not in (1, 2) or held.shape[-1] != ranks * per_rank:
        raise invalid(
            f"the placement has the shape {list(held.shape)}; with {ranks} ranks of {per_rank} slots it must be "
            f"[{ranks * per_rank}] or [layers, {ranks * per_rank}]"
        )
    if held.dtype.kind != "i":
        raise invalid(f"the placement holds {held.dtype}; it must hold integers that fit in int64")
    experts = natural("experts", experts)
    exchange._native.set_placement(held.ravel().tolist(), len(np.atleast_2d(held)), experts, exchange._stream())
    exchange._load_sizes = (*held.shape[:-1], experts)


def find_slots(exchange: Exchange, ids: Any, layer: int, out: Any) -> Any:
    library = library_of(ids, "ids")
    # Naming the sizes takes the quick way through the check.
    sizes: tuple[Any, ...] = ids.shape if ids.ndim == 2 else (None, None)
    source = library.check("ids", ids, ("int32", "int64"), sizes)
    is_wide = ids.itemsize == 8
    kind = "int64" if is_wide else "int32"
    if out is None:
        out = library.empty(ids.shape, kind)
    target = library.check("out", out, (kind,), sizes, written=True)
    stream = exchange._stream(library)
    tokens, top_k = sizes
    exchange._native.find_slots(tokens, top_k, source, is_wide, natural("layer", layer), target, stream)
    return out


def read_load(exchange: Exchange, out: Any, reset: bool) -> None:
    if exchange._load_sizes is None:
        raise invalid("the exchange has no placement; call set_placement first")
    library = library_of(out, "out")
    address = library.check("out", out, ("int64",), exchange._load_sizes, written=True)
    exchange._native.read_load(address, bool(reset), exchange._stream(library))
