"""The output of a dispatch: its arrays, their sizes, and the handle that comes with them."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorferry import _core
from tensorferry._errors import invalid
from tensorferry.moe._libraries import Library
from tensorferry.moe._plans import READERS
from tensorferry.moe._send_buffer import hand_out
from tensorferry.moe._shape import Shape

if TYPE_CHECKING:
    from tensorferry.moe._exchange import Exchange

_TILE_ROWS = 128


@dataclasses.dataclass(eq=False, repr=False)
class Handle:
    """The routing of a dispatch, for any number of combines and repeats. It does not keep the rows alive."""

    _exchange_number: int
    _shape: Shape
    _tokens: int
    _has_weights: bool
    _routing: Any
    _leading_sizes: tuple[int, ...] = ()
    # These two are None if a PyTorch operator made the routing, until a call outside the operators needs them.
    _progress: _core.MoeProgress | None = None
    _library: Library | None = None
    _weights_to_differentiate: Any = None  # Those of the dispatch, if a combine applies them.


READERS[Handle] = (operator.attrgetter("_shape._key", "_tokens", "_has_weights", "_leading_sizes", "_library"),)


@dataclasses.dataclass(frozen=True, eq=False)
class Arrivals:
    """What a dispatch delivers, in the library and on the device of its input. A field that does not apply is None."""

    rows: Any  #: The tokens, in the shape's layout. Unused rows hold arbitrary bytes.
    scales: Any  #: The scales of quantised rows.
    expert_counts: Any  #: Each local expert's rows or, with a row for each token, the `ids` that name it.
    rank_counts: Any  #: The tokens that came from each rank.
    source_tokens: Any  #: Each row's token index on its source rank.
    ranges: Any  #: With a row for each token and expert, for each expert and rank: `first row << 32 | rows`.
    ids: Any  #: With a row for each token: its local experts, and -1 elsewhere.
    weights: Any  #: With a row for each token: the weights of its local experts, and 0 elsewhere.
    handle: Handle  #: For the combine.
    row_weights: Any = None  #: On request, with a row for each token and expert: the token's weight for that expert.


#: The arrays of Arrivals, in the order of their C++ description.
ARRAYS = ("rows", "scales", "expert_counts", "rank_counts", "source_tokens", "ranges", "ids", "weights", "row_weights")
_NO_ARRIVALS: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Arrivals))


class RowForm(NamedTuple):
    """One token, as it arrives."""

    width: int
    kind: str
    scale_sizes: tuple[int, ...] = ()
    scale_kind: str | None = None
    scale_size: int = 4
    is_fp8: bool = False


class Wanted(NamedTuple):
    """Which arrays a dispatch fills."""

    row: RowForm
    repeats: bool
    weights: bool
    row_weights: bool
    tiled_scales: bool
    rank_counts: bool
    view: bool  # The rows and their scales lie in a send buffer.


class ArrayForm(NamedTuple):
    sizes: tuple[int, ...]
    kind: str
    is_transposed: bool = False  # The caller gets it with its last two axes swapped.


def leading_sizes(shape: Shape, rows: int | None) -> tuple[int, ...]:
    if shape.layout in ("flat", "packed"):
        return (shape.max_rows if rows is None else rows,)
    if shape.layout == "rank_major":
        return shape.ranks, shape.max_tokens
    return shape.experts_per_rank, shape.ranks * shape.max_tokens


def _scales_form(shape: Shape, wanted: Wanted, leading: tuple[int, ...]) -> ArrayForm | None:
    row, is_expert_major = wanted.row, shape.layout == "expert_major"
    if row.scale_kind is None:
        return None
    if wanted.tiled_scales:
        experts, rows = (leading[:1], leading[1]) if is_expert_major else ((), math.prod(leading))
        tiles, words = (rows + _TILE_ROWS - 1) // _TILE_ROWS, math.prod(row.scale_sizes) * row.scale_size // 4
        in_word = (4 // row.scale_size,) if row.scale_size < 4 else ()
        return ArrayForm((*experts, tiles, words, 32, 4, *in_word), row.scale_kind)
    if row.is_fp8 and is_expert_major:
        return ArrayForm((leading[0], *row.scale_sizes, leading[1]), row.scale_kind, True)
    return ArrayForm((*leading, *row.scale_sizes), row.scale_kind)


def array_forms(shape: Shape, wanted: Wanted, leading: tuple[int, ...]) -> tuple[ArrayForm | None, ...]:
    """For each of ARRAYS."""
    forms = {"scales": _scales_form(shape, wanted, leading)}
    if wanted.row.width:
        forms["rows"] = ArrayForm((*leading, wanted.row.width), wanted.row.kind)
    if wanted.row_weights:
        forms["row_weights"] = ArrayForm(leading, "float32")
    if not wanted.repeats:
        forms["expert_counts"] = ArrayForm((shape.experts_per_rank,), "int32")
        forms["rank_counts"] = ArrayForm((shape.ranks,), "int32") if wanted.rank_counts else None
        forms["source_tokens"] = ArrayForm(leading, "int32")
        if shape._has_expert_rows:
            forms["ranges"] = ArrayForm((shape.experts_per_rank, shape.ranks), "int64")
        else:
            forms["ids"] = ArrayForm((*leading, shape.top_k), "int32")
            forms["weights"] = ArrayForm((*leading, shape.top_k), "float32") if wanted.weights else None
    return tuple(forms.get(name) for name in ARRAYS)


def _reused(library: Library, out: Arrivals, name: str, form: ArrayForm) -> Any:
    array = getattr(out, name)
    if array is None or (form.is_transposed and array.ndim != 3):
        raise invalid(f"out has no {name} like those of this dispatch")
    dense = array.swapaxes(1, 2) if form.is_transposed else array
    library.check(f"out.{name}", dense, (form.kind,), form.sizes, written=True)
    return array


class Output:
    """The arrays that dispatches of one kind fill."""

    def __init__(self, library: Library, shape: Shape, wanted: Wanted, leading: tuple[int, ...]) -> None:
        self.leading, self._library = leading, library
        forms = enumerate(zip(ARRAYS, array_forms(shape, wanted, leading), strict=True), 1)
        present = [(name, place, form) for place, (name, form) in forms if form is not None]
        self._views = [each for each in present if wanted.view and each[0] in ("rows", "scales")]
        self._forms = [each for each in present if each not in self._views]
        self._view_forms = [(form.sizes, library.dtype_for(form.kind)) for _, _, form in self._views]
        self._recipes = tuple((name, place, library.recipe(*form)) for name, place, form in self._forms)
        self._fields = [math.prod(leading), *[0] * len(ARRAYS), wanted.tiled_scales]

    def make(
        self, exchange: Exchange, handle: Handle, out: Arrivals | None, allocate: Callable[..., Any]
    ) -> tuple[Arrivals, list[int]]:
        """Gives the arrays and the fields of their C++ description. Any but views are new, or those of `out`."""
        arrays, fields = _NO_ARRIVALS.copy(), self._fields.copy()
        arrays["handle"] = handle
        if out is None:
            _core.allocate_arrays(allocate, self._library.address, self._recipes, arrays, fields)
        else:
            for name, place, form in self._forms:
                arrays[name] = _reused(self._library, out, name, form)
                fields[place] = self._library.address(arrays[name])
        if self._views:  # Last, so that a refused `out` takes no send buffer.
            self._add_views(exchange, arrays, fields)
        arrivals = object.__new__(Arrivals)  # The constructor of a frozen class takes as long as two allocations.
        object.__setattr__(arrivals, "__dict__", arrays)
        return arrivals, fields

    def _add_views(self, exchange: Exchange, arrays: dict[str, Any], fields: list[int]) -> None:
        views = hand_out(exchange, self._library, self._view_forms)
        for (name, place, form), view in zip(self._views, views, strict=True):
            arrays[name] = view.swapaxes(-1, -2) if form.is_transposed else view
            fields[place] = self._library.address(view)

    def clear(self, arrivals: Arrivals) -> None:
        for name, _, _ in (*self._views, *self._forms):
            self._library.clear(getattr(arrivals, name))


output_for = functools.lru_cache(maxsize=256)(Output)


def arrivals_of(arrays: list[Any], handle: Handle) -> Arrivals:
    """Takes ARRAYS."""
    rows, scales, expert_counts, rank_counts, source_tokens, ranges, ids, weights, row_weights = arrays
    return Arrivals(rows, scales, expert_counts, rank_counts, source_tokens, ranges, ids, weights, handle, row_weights)
