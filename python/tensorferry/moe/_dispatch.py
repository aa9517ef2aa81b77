"""Turns the arguments of a dispatch into native calls."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tensorferry import _core
from tensorferry._errors import invalid
from tensorferry.moe._arrivals import ARRAYS, Arrivals, Handle, RowForm, Wanted, leading_sizes, output_for
from tensorferry.moe._libraries import Library, library_of
from tensorferry.moe._pending import Pending
from tensorferry.moe._plans import Plans
from tensorferry.moe._shape import FORMATS, Shape, natural, number_of

if TYPE_CHECKING:
    from tensorferry.moe._exchange import Exchange

FP8_GROUP = 128
_NVFP4_GROUP = 16
_ROWS, _SCALES, _IDS, _WEIGHTS, _GLOBAL_SCALE = 1, 2, 3, 5, 12  # The addresses among the fields of the tokens.
_OUTPUT_ROWS = 1  # And among those of the arrivals.


class DispatchCall(NamedTuple):
    """The arguments of Exchange.dispatch()."""

    x: Any  # None to make the routing alone.
    ids: Any  # A Handle for a repeat.
    weights: Any
    format: str
    scales: Any
    rows: int | Literal["exact"] | None
    shape: Shape | None
    global_scale: Any = None
    tiled_scales: bool = False
    row_weights: bool = False
    sm_budget: int = 0
    zeroed: bool = False
    view: bool = False
    rank_counts: bool = True  # A stand-in that would drop them saves their allocation.


Inputs = tuple[Any, Any, Any, Any, Any]  # The arrays of a call, in this order:
_inputs_of = operator.attrgetter("x", "scales", "ids", "weights", "global_scale")


@functools.lru_cache(maxsize=256)
def _known_row_form(format: str, hidden: int) -> RowForm:
    if format == "bf16":
        return RowForm(hidden, "bfloat16")
    if format == "nvfp4":
        return RowForm(hidden // 2, "uint8", (hidden // _NVFP4_GROUP,), "float8_e4m3fn", 1)
    if format == "fp8_ue8m0":
        return RowForm(hidden, "float8_e4m3fn", (-(-(hidden // FP8_GROUP) // 4),), "int32", 4, True)
    return RowForm(hidden, "float8_e4m3fn", (hidden // FP8_GROUP,), "float32", 4, True)


def row_form(library: Library, call: DispatchCall, hidden: int) -> RowForm:
    x, scales = call.x, call.scales
    if call.format != "opaque":
        return _known_row_form(call.format, hidden)
    if x is None:
        return RowForm(0, "uint8")
    if scales is None:
        return RowForm(x.shape[1], library.kind_of(x))
    return RowForm(x.shape[1], library.kind_of(x), tuple(scales.shape[1:]), library.kind_of(scales), scales.itemsize)


def wanted_by(call: DispatchCall, row: RowForm) -> Wanted:
    repeats = isinstance(call.ids, Handle)
    has_weights = call.weights is not None
    options = bool(call.row_weights), bool(call.tiled_scales), call.rank_counts, bool(call.view)
    return Wanted(row, repeats, has_weights, *options)


def shape_of_call(call: DispatchCall, default: Shape) -> Shape:
    if not isinstance(call.ids, Handle):
        return call.shape or default
    if call.rows is not None or call.shape is not None:
        raise invalid("a repeated dispatch takes `rows` and `shape` from its handle")
    return call.ids._shape


def _check_rows(library: Library, call: DispatchCall, hidden: int) -> RowForm:
    x, scales, format = call.x, call.scales, call.format
    if scales is not None and format == "bf16":
        raise invalid(f"x has scales, so format must say which kind: {', '.join(FORMATS[1:])}")
    if (call.global_scale is not None) != (format == "nvfp4" and scales is None):
        raise invalid("global_scale is for quantising to nvfp4, which needs it")
    if format != "opaque":
        row = row_form(library, call, hidden)
        kind, width = ("bfloat16", hidden) if scales is None else (row.kind, row.width)
        library.check("x", x, (kind,), (x.shape[0] if x.ndim == 2 else None, width))
        if scales is not None:
            library.check_form("scales", scales, (str(row.scale_kind),), (len(x), *row.scale_sizes))
        return row
    if x is not None:
        library.check("x", x, (), (None, None))
        if x.shape[1] == 0:
            raise invalid("x has no channels")
    if scales is not None:
        library.check_form("scales", scales, (), (len(x),) if getattr(scales, "ndim", 0) == 1 else (len(x), None))
    return row_form(library, call, hidden)


def _check_requests(call: DispatchCall, shape: Shape, row: RowForm) -> None:
    """The receive phase would refuse these too, but only after the send phase."""
    has_weights = call.weights is not None or (isinstance(call.ids, Handle) and call.ids._has_weights)
    if call.row_weights and not (has_weights and shape._has_expert_rows):
        raise invalid("row_weights needs weights, and a layout with a row for each token and expert")
    scale_bytes = 0 if row.scale_kind is None else math.prod(row.scale_sizes) * row.scale_size
    if call.tiled_scales and (scale_bytes == 0 or scale_bytes % 4):
        raise invalid(f"tiles hold whole 32-bit words, but a row has {scale_bytes} bytes of scales")


class DispatchPlan:
    """All that a call's signature decides: its checks, and its fields other than addresses.

    It runs any call with that signature, and only the addresses are checked again.
    """

    def __init__(self, call: DispatchCall, default_shape: Shape) -> None:
        x, ids, weights, scales = call.x, call.ids, call.weights, call.scales
        shape = shape_of_call(call, default_shape)
        format_number = number_of("format", call.format, FORMATS)
        library = library_of(ids, "ids") if x is None and call.format == "opaque" else library_of(x, "x")
        row = _check_rows(library, call, shape.hidden)
        count, repeats = (ids if x is None else x).shape[0], isinstance(ids, Handle)
        if call.row_weights or call.tiled_scales:
            _check_requests(call, shape, row)
        if not repeats:
            library.check("ids", ids, ("int32", "int64"), (count, shape.top_k))
        if weights is not None:
            library.check("weights", weights, ("float32",), (count, shape.top_k))
        if call.global_scale is not None:
            library.check("global_scale", call.global_scale, ("float32",), (1,) * getattr(call.global_scale, "ndim", 0))
        strides = (0, 0) if scales is None else library.byte_strides(scales)
        self._tokens = [
            count,
            0,  # _ROWS
            0,  # _SCALES
            0,  # _IDS
            not repeats and ids.itemsize == 8,
            0,  # _WEIGHTS
            format_number,
            0 if x is None else row.width * x.itemsize,
            0 if scales is None else math.prod(row.scale_sizes),
            row.scale_size,
            strides[0],
            strides[-1],
            0,  # _GLOBAL_SCALE
            natural("sm_budget", call.sm_budget),
        ]
        self.library, self.shape, self._count, self._repeats = library, shape, count, repeats
        self._wanted, self._routing = wanted_by(call, row), library.recipe((shape._routing_bytes,), "uint8")
        self._is_exact, self._is_zeroed = call.rows == "exact", bool(call.zeroed)
        self._takes_rows_from_out = call.rows is None and not repeats
        rows = _row_count(shape, 0 if self._is_exact else call.rows)
        leading = ids._leading_sizes if repeats else leading_sizes(shape, rows)
        self._output = output_for(library, shape, self._wanted, leading)

    def run(self, exchange: Exchange, inputs: Inputs, out: Arrivals | None) -> Arrivals:
        allocate, native = self.library.allocator(), exchange._native
        progress, handle, arguments = self._begin(exchange, inputs, allocate)
        stream = exchange._stream()
        if self._is_exact:
            if out is not None or self.library.is_capturing() or stream != self.library.stream():
                raise invalid("rows='exact' waits for the current stream: it goes with no graph, `out` or other stream")
            return self._send(_ExactDispatch(exchange, progress, self, handle, inputs), arguments, 0, True).receive()
        arrivals, fields = self.make_output(exchange, handle, out, allocate)
        both_phases: Callable[..., None] = native.repeat_dispatch if self._repeats else native.dispatch
        try:
            both_phases(progress, *arguments, fields, stream)
        except BaseException:
            Pending(exchange, progress, arrivals, native.receive_dispatch, fields, inputs)._keep_whole_call()
            raise
        return arrivals

    def send(self, exchange: Exchange, inputs: Inputs, out: Arrivals | None, rows_stay: bool) -> Pending[Arrivals]:
        if self._is_exact:
            raise TypeError("rows must be an integer, not 'exact'")
        if 0 < self.shape.tokens_per_round < self.shape.max_tokens:
            raise invalid("send_dispatch takes no shape with several rounds; use the whole call")
        allocate = self.library.allocator()
        progress, handle, arguments = self._begin(exchange, inputs, allocate)
        arrivals, fields = self.make_output(exchange, handle, out, allocate)
        read = inputs[:2] if rows_stay else ()
        pending = Pending(exchange, progress, arrivals, exchange._native.receive_dispatch, fields, read)
        return self._send(pending, arguments, fields[_OUTPUT_ROWS], rows_stay)

    def _begin(
        self, exchange: Exchange, inputs: Inputs, allocate: Callable[..., Any]
    ) -> tuple[_core.MoeProgress, Handle, tuple[Any, ...]]:
        """Also gives the arguments that follow the progress in a native call. Nothing is sent yet."""
        x, scales, ids, weights, global_scale = inputs
        library, tokens, progress = self.library, self._tokens.copy(), _core.MoeProgress()
        address = library.address
        if x is not None:
            tokens[_ROWS] = address(x)
        if scales is not None:
            tokens[_SCALES] = address(scales)
        if weights is not None:
            tokens[_WEIGHTS] = address(weights)
        if global_scale is not None:
            tokens[_GLOBAL_SCALE] = address(global_scale)
        arguments: tuple[Any, ...]
        if self._repeats:
            handle, arguments = ids, (exchange._progress_of(ids), tokens)
        else:
            tokens[_IDS] = address(ids)
            shape, routing, leading = self.shape, allocate(*self._routing), self._output.leading
            handle = Handle(
                exchange._number, shape, self._count, weights is not None, routing, leading, progress, library
            )
            arguments = shape._native, tokens, address(routing)
        exchange._begin_call(library)
        return progress, handle, arguments

    def make_output(
        self,
        exchange: Exchange,
        handle: Handle,
        out: Arrivals | None,
        allocate: Callable[..., Any],
        rows: int | None = None,
    ) -> tuple[Arrivals, list[int]]:
        """`rows` replaces those of the call."""
        if self._is_zeroed and (out is not None or exchange._stream() != self.library.stream()):
            raise invalid("zeroed clears new arrays on the current stream: it goes with no `out` or other stream")
        if out is not None and self._takes_rows_from_out and out.source_tokens is not None:
            rows = len(out.source_tokens)
        output = self._output
        if rows is not None:
            output = output_for(self.library, self.shape, self._wanted, leading_sizes(self.shape, rows))
            handle._leading_sizes = output.leading
        made = output.make(exchange, handle, out, allocate)
        if self._is_zeroed:
            output.clear(made[0])
        return made

    def _send(
        self, pending: Pending[Any], arguments: tuple[Any, ...], output_rows: int, rows_stay: bool
    ) -> Pending[Arrivals]:
        exchange = pending._exchange
        if self._repeats:
            return pending._send(exchange._native.send_repeated_dispatch, *arguments, exchange._stream(), output_rows)
        return pending._send(exchange._native.send_dispatch, *arguments, exchange._stream(), output_rows, rows_stay)


_plan_for = Plans(DispatchPlan).find


class _ExactDispatch(Pending[Any]):
    """Its output is made once the counts have come."""

    _is_of_whole_call = True

    def __init__(
        self, exchange: Exchange, progress: _core.MoeProgress, plan: DispatchPlan, handle: Handle, inputs: Inputs
    ) -> None:
        super().__init__(exchange, progress, None, exchange._native.receive_dispatch, [], inputs)
        self._plan, self._handle = plan, handle
        self._counts = plan.library.empty((plan.shape.experts_per_rank + plan.shape.ranks,), "int32")

    def _receive(self) -> None:
        exchange, library, shape = self._exchange, self._plan.library, self._plan.shape
        experts, counts, stream = shape.experts_per_rank, self._counts, exchange._stream()
        addresses = library.address(counts), library.address(counts[experts:])
        exchange._native.count_dispatch(self._progress, *addresses, stream)
        exchange._synchronize()
        found = counts.tolist()
        padded = sum(count + -count % shape.alignment for count in found[:experts])
        rows = sum(found[experts:]) if shape.layout == "flat" else padded
        try:
            self.output, fields = self._plan.make_output(exchange, self._handle, None, library.allocator(), rows)
        except Exception:
            # If the output cannot be made, a receive into nothing keeps the ranks in step.
            self._receive_phase(self._progress, [0] * (len(ARRAYS) + 2), stream)
            exchange._pending.pop(self._progress, None)
            raise
        self._receive_phase(self._progress, fields, stream)


def _row_count(shape: Shape, rows: Any) -> int | None:
    if rows is not None and shape.layout not in ("flat", "packed"):
        raise invalid(f"only the flat and packed layouts take `rows`, not {shape.layout}")
    return None if rows is None else natural("rows", rows)


def check_dispatch(call: DispatchCall) -> None:
    """Raises for arrays that a dispatch with a `shape` would refuse."""
    _plan_for(call, call.shape)


def dispatch(exchange: Exchange, call: DispatchCall, out: Arrivals | None = None) -> Arrivals:
    return _plan_for(call, exchange.shape).run(exchange, _inputs_of(call), out)


def send_dispatch(exchange: Exchange, call: DispatchCall, out: Arrivals | None, rows_stay: bool) -> Pending[Arrivals]:
    return _plan_for(call, exchange.shape).send(exchange, _inputs_of(call), out, rows_stay)
