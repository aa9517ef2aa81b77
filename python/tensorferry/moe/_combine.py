"""Turns the arguments of a combine into native calls."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorferry import _core
from tensorferry._errors import invalid
from tensorferry.moe._arrivals import Handle
from tensorferry.moe._dispatch import FP8_GROUP
from tensorferry.moe._libraries import ROW_ALIGNMENT, Library, library_of
from tensorferry.moe._pending import Pending
from tensorferry.moe._plans import Plans
from tensorferry.moe._shape import Shape, natural

if TYPE_CHECKING:
    from tensorferry.moe._exchange import Exchange

# In the order of the C++ enumeration.
RESULT_KINDS = ("bfloat16", "float16", "float32")
# The addresses among the fields of the results, and among those of the sums.
_ROWS, _SCALES, _CARRIED, _SIGNALS = 0, 4, 7, 8
_SUMS, _WEIGHTS, _BIASES, _CARRIED_SUMS = 0, 1, 2, 4


class Signals(NamedTuple):
    """The words through which a kernel on another stream tells an expert-major combine which rows it has written."""

    words: Any  #: int32 or uint32: each local expert's signals, one expert after the other.
    expected: int  #: The value that a word takes when its rows are written.
    rows_per_signal: int | None = None  #: By default each expert has one signal.


class CombineCall(NamedTuple):
    """The arguments of Exchange.combine()."""

    y: Any
    handle: Handle
    weights: Any
    format: str | None
    scales: Any
    weighted: bool
    carry_weights: Any
    signals: Signals | None
    sm_budget: int
    biases: tuple[Any, ...] = ()


Inputs = tuple[Any, Handle, Any, Any, Any, Signals | None, tuple[Any, ...]]  # The arrays of a call, in this order:
_inputs_of = operator.attrgetter("y", "handle", "weights", "scales", "carry_weights", "signals", "biases")


def biases_of(bias: Any) -> tuple[Any, ...]:
    if bias is None:
        return ()
    biases = tuple(each for each in (bias if isinstance(bias, tuple) else (bias,)) if each is not None)
    if len(biases) > 2:
        raise invalid(f"there are {len(biases)} biases; the limit is 2")
    return biases


def _check_weights(library: Library, call: CombineCall) -> None:
    handle, shape = call.handle, call.handle._shape
    if call.weights is None:
        if shape.layout == "expert_major" and call.weighted and not handle._has_weights:
            raise invalid("an expert-major combine needs weights, here or in its dispatch")
        return
    if shape.layout != "expert_major":
        raise invalid("only an expert-major combine takes weights; the others get them from dispatch")
    library.check("weights", call.weights, ("float32",), (handle._tokens, shape.top_k))


def _signal_fields(library: Library, shape: Shape, signals: Signals | None) -> tuple[int, int]:
    """Those after the address."""
    if signals is None:
        return 0, 0
    if not isinstance(signals, Signals):
        raise TypeError(f"signals must be a Signals, not {type(signals).__name__}")
    library.check("signals.words", signals.words, ("int32", "uint32"), (None,))
    most = shape.ranks * shape.max_tokens
    rows = most if signals.rows_per_signal is None else natural("rows_per_signal", signals.rows_per_signal)
    if rows == 0:
        raise invalid("rows_per_signal is 0")
    if len(signals.words) < (needed := shape.experts_per_rank * -(-most // rows)):
        raise invalid(f"there are {len(signals.words)} signals, but the rows need {needed}")
    return natural("the expected signal", signals.expected, 32), rows


class CombinePlan:
    """All that a call's signature decides: its checks, and its fields other than addresses.

    It runs any call with that signature, and only the addresses are checked again.
    """

    def __init__(self, call: CombineCall, out: Any) -> None:
        y, handle, scales, carried = call.y, call.handle, call.scales, call.carry_weights
        library, shape, leading = library_of(handle._routing, "handle"), handle._shape, handle._leading_sizes
        if call.format not in (None, "fp8") or (scales is not None and call.format is None):
            raise invalid(f"format is {call.format!r}; it must be 'fp8', or None if y has no scales")
        hidden = y.shape[-1] if getattr(y, "ndim", 0) else None
        library.check("y", y, RESULT_KINDS if scales is None else ("float8_e4m3fn",), (*leading, hidden))
        if not hidden:
            raise invalid("y has no channels")
        kind = library.kind_of(y) if scales is None else "bfloat16"
        if scales is not None:
            library.check("scales", scales, ("float32",), (*leading, hidden // FP8_GROUP))
        if carried is not None:
            carried_sizes = leading if shape._has_expert_rows else (*leading, shape.top_k)
            library.check("carry_weights", carried, ("float32",), carried_sizes)
        self._results = [
            0,  # _ROWS
            hidden,
            RESULT_KINDS.index(kind),
            call.format is not None,
            0,  # _SCALES
            not call.weighted,
            carried is not None,
            0,  # _CARRIED
            0,  # _SIGNALS
            *_signal_fields(library, shape, call.signals),
            natural("sm_budget", call.sm_budget),
        ]
        _check_weights(library, call)
        sizes = (handle._tokens, hidden)
        if out is not None:
            library.check("out", out, (kind,), sizes, written=True)
        for bias in call.biases:
            library.check("bias", bias, (kind,), sizes)
        self._library, self._sums = library, library.recipe(sizes, kind)
        self._has_tokens = handle._tokens > 0

    def run(self, exchange: Exchange, dispatch: _core.MoeProgress, inputs: Inputs, out: Any) -> Any:
        output, results, fields = self._begin(exchange, inputs, out)
        progress = _core.MoeProgress()
        try:
            exchange._native.combine(progress, dispatch, results, fields, exchange._stream())
        except BaseException:
            Pending(exchange, progress, output, exchange._native.receive_combine, fields, inputs)._keep_whole_call()
            raise
        return output

    def send(
        self, exchange: Exchange, dispatch: _core.MoeProgress, inputs: Inputs, out: Any, rows_stay: bool
    ) -> Pending[Any]:
        output, results, fields = self._begin(exchange, inputs, out)
        y, rows, sums, native = inputs[0], results[_ROWS], fields[_SUMS], exchange._native
        if out is not None and rows < sums + out.nbytes and sums < rows + y.nbytes:
            rows_stay = False
        weights, fields[_WEIGHTS] = fields[_WEIGHTS], 0  # The send phase keeps them.
        read = inputs[1], y if rows_stay else None
        pending = Pending(exchange, _core.MoeProgress(), output, native.receive_combine, fields, read)
        return pending._send(native.send_combine, dispatch, results, weights, exchange._stream(), sums, rows_stay)

    def _begin(self, exchange: Exchange, inputs: Inputs, out: Any) -> tuple[Any, list[int], list[int]]:
        """Gives the output, and the fields of the results and of the sums. Nothing is sent yet."""
        y, handle, weights, scales, carried, signals, biases = inputs
        library, results = self._library, self._results.copy()
        address = library.address
        results[_ROWS] = address(y)
        if scales is not None:
            results[_SCALES] = address(scales)
        if signals is not None:
            results[_SIGNALS] = address(signals.words)
        output = library.allocator()(*self._sums) if out is None else out
        fields = [address(output) if out is None else self._address_of_rows("out", out), 0, 0, 0, 0]
        if weights is not None:
            fields[_WEIGHTS] = address(weights)
        if biases:
            for place, bias in enumerate(biases, _BIASES):
                fields[place] = self._address_of_rows("bias", bias)
        if carried is not None:
            output = output, library.empty((handle._tokens, handle._shape.top_k), "float32")
            results[_CARRIED], fields[_CARRIED_SUMS] = address(carried), address(output[1])
        exchange._begin_call(library)
        return output, results, fields

    def _address_of_rows(self, name: str, array: Any) -> int:
        address = self._library.address(array)
        if address % ROW_ALIGNMENT and self._has_tokens:
            raise invalid(f"{name} does not start at a multiple of {ROW_ALIGNMENT} bytes")
        return address


_plan_for = Plans(CombinePlan).find


def combine(exchange: Exchange, call: CombineCall, out: Any = None) -> Any:
    dispatch = exchange._progress_of(call.handle)  # First, because it completes the handle's signature.
    return _plan_for(call, out).run(exchange, dispatch, _inputs_of(call), out)


def send_combine(exchange: Exchange, call: CombineCall, out: Any, rows_stay: bool) -> Pending[Any]:
    dispatch = exchange._progress_of(call.handle)
    return _plan_for(call, out).send(exchange, dispatch, _inputs_of(call), out, rows_stay)
