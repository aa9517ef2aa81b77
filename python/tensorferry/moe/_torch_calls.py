"""The calls of an exchange, when PyTorch compiles them or records them for a gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from tensorferry._errors import Error, ErrorCode, invalid
from tensorferry.moe import _combine, _dispatch, _operators
from tensorferry.moe._arrivals import ARRAYS, Arrivals, Handle, arrivals_of
from tensorferry.moe._combine import CombineCall, Signals
from tensorferry.moe._dispatch import DispatchCall
from tensorferry.moe._exchange import Exchange
from tensorferry.moe._gradients import NoGradient
from tensorferry.moe._libraries import is_compiling, library_of
from tensorferry.moe._pending import Finished, Pending

_SUMMED_TYPES = tuple(getattr(torch, kind) for kind in _combine.RESULT_KINDS)


def _needs_gradient(tensor: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(tensor, torch.Tensor) and tensor.requires_grad


def _detached(tensor: Any) -> Any:
    return None if tensor is None else tensor.detach()


def _without_gradient(reason: str, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    sources = [each for each in inputs if _needs_gradient(each)]
    if sources:
        _mark(reason, [each for each in outputs if each is not None and each.is_floating_point()], sources)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mark(reason: str, outputs: Sequence[Any], sources: Sequence[Any]) -> None:
    for output in outputs:
        if output.grad_fn is not None and output._base is None:
            output.detach_()  # An `out` that is used again would otherwise keep the graphs of all its calls.
        if not output.is_inference() and not (output.is_leaf and output.requires_grad):
            NoGradient.apply(output, reason, *sources)


def _why_no_operator(exchange: Exchange, tensors: Sequence[Any], out: Any) -> str | None:
    """An operator makes its output, on the current stream. Calls with bad arrays are left to raise as usual."""
    if is_compiling():
        return None
    if out is not None:
        return "a call with `out`"
    if not all(each is None or isinstance(each, torch.Tensor) for each in tensors):
        return "a call with arrays of another library"
    library = library_of(next(each for each in tensors if each is not None), "x")
    return None if exchange._stream(library) == library.stream() else "a call on another stream than the current one"


def _routing_arguments(exchange: Exchange, handle: Handle) -> tuple[Any, ...]:
    exchange._require_own(handle)
    if not is_compiling() and handle._progress is not None and not handle._progress.is_received():
        raise Error(ErrorCode.BUSY, "the handle's dispatch has not been received yet")
    group = _operators.group_of(exchange, handle._shape)
    return group, handle._routing, list(handle._leading_sizes), handle._has_weights


def _keep_weights(call: DispatchCall, handle: Handle) -> None:
    if handle is not call.ids and handle._shape._has_expert_rows and _needs_gradient(call.weights):
        handle._weights_to_differentiate = call.weights


def _mark_arrivals(reason: str, call: DispatchCall, arrivals: Arrivals) -> None:
    _without_gradient(reason, (arrivals.rows, arrivals.scales), (call.x, call.scales))
    _without_gradient(reason, (arrivals.weights, arrivals.row_weights), (call.weights,))
    _keep_weights(call, arrivals.handle)


def _without_view(call: DispatchCall) -> DispatchCall:
    """A backward pass reads the rows after their send buffer has been used again."""
    return call._replace(view=False)


def dispatch(exchange: Exchange, call: DispatchCall, out: Arrivals | None) -> Arrivals:
    x, ids, weights, scales = call.x, call.ids, call.weights, call.scales
    repeats = isinstance(ids, Handle)
    if reason := _why_no_operator(exchange, (x, None if repeats else ids, weights, scales, call.global_scale), out):
        arrivals = _dispatch.dispatch(exchange, _without_view(call), out)
        _mark_arrivals(reason, call, arrivals)
        return arrivals

    shape = _dispatch.shape_of_call(call, exchange.shape)
    if repeats and x.shape[0] != ids._tokens:
        raise invalid(f"there are {x.shape[0]} tokens, but the routing is for {ids._tokens}")
    routing = _routing_arguments(exchange, ids) if repeats else (_operators.group_of(exchange, shape), None, [], False)
    is_plain = x is None or (call.format in ("bf16", "opaque") and scales is None and x.dtype in _SUMMED_TYPES)
    tokens = (
        x if is_plain else x.detach(),
        None if repeats else ids,
        weights,
        _detached(scales),
        _detached(call.global_scale),
    )
    is_exact = isinstance(call.rows, str) and call.rows == "exact"
    # NaN in an unused row would reach the experts' gradients.
    zeroed = bool(call.zeroed) or _needs_gradient(x) or _needs_gradient(weights)
    options = is_exact, bool(call.tiled_scales), bool(call.row_weights), call.sm_budget, zeroed
    rows = call.rows
    if is_exact:
        rows = _operators.count(*routing, *map(_detached, tokens), call.format, None, *options).item()
        torch._check(rows >= 0)
    elif rows is None and out is not None and shape.layout in ("flat", "packed") and not repeats:
        rows = out.source_tokens.shape[0]
    *tensors, made = _operators.dispatch(*routing, *tokens, call.format, rows, *options)
    # The operator gives an empty row of bytes for each array that does not apply.
    arrays = [
        None if each.dtype == torch.uint8 and each.dim() == 1 and name != "scales" else each
        for name, each in zip(ARRAYS, tensors, strict=True)
    ]
    if scales is None and call.format in ("bf16", "opaque"):
        arrays[ARRAYS.index("scales")] = None
    handle = ids
    if not repeats:
        leading = tuple(tensors[ARRAYS.index("source_tokens")].shape)
        handle = Handle(exchange._number, shape, ids.shape[0], weights is not None, made, leading)
    _keep_weights(call, handle)
    arrivals = arrivals_of(arrays, handle)
    if not is_plain:
        _without_gradient("a dispatch of quantised rows", (arrivals.rows, arrivals.scales), (x, scales))
    if out is None:
        return arrivals
    for name, array in zip(ARRAYS, arrays, strict=True):
        if array is not None:
            getattr(out, name).copy_(array)
    return dataclasses.replace(out, handle=handle)


def send_dispatch(exchange: Exchange, call: DispatchCall, out: Arrivals | None, rows_stay: bool) -> Pending[Arrivals]:
    if is_compiling():
        return Finished(dispatch(exchange, call, out))
    pending = _dispatch.send_dispatch(exchange, _without_view(call), out, rows_stay)
    _mark_arrivals("a dispatch in two phases", call, pending.output)
    return pending


def _applied_dispatch_weights(call: CombineCall) -> Any:
    return call.handle._weights_to_differentiate if call.weights is None and call.weighted else None


def _mark_sums(reason: str, call: CombineCall, output: Any) -> None:
    inputs = call.y, call.scales, call.weights, _applied_dispatch_weights(call), *call.biases
    _without_gradient(reason, [output if call.carry_weights is None else output[0]], inputs)


def combine(exchange: Exchange, call: CombineCall, out: Any) -> Any:
    y, scales, carried = call.y, call.scales, call.carry_weights
    reason = _why_no_operator(exchange, (y, call.weights, scales, carried, *call.biases), out)
    if reason or call.format not in (None, "fp8"):
        output = _combine.combine(exchange, call, out)
        _mark_sums(str(reason), call, output)
        return output

    bias, second_bias = (*call.biases, None, None)[:2]
    inputs = [y, call.weights, _applied_dispatch_weights(call), bias, second_bias]
    if scales is not None:
        inputs = [_detached(each) for each in inputs]
    sums, weights = _operators.combine(
        *_routing_arguments(exchange, call.handle),
        call.handle._tokens,
        *inputs,
        _detached(scales),
        _detached(carried),
        call.format is not None,
        bool(call.weighted),
        *(call.signals or Signals(None, 0)),
        call.sm_budget,
    )
    output = sums if out is None else out.copy_(sums)
    if carried is not None:
        output = output, weights
    if scales is not None:
        _mark_sums("a combine of quantised rows", call, output)
    return output


def send_combine(exchange: Exchange, call: CombineCall, out: Any, rows_stay: bool) -> Pending[Any]:
    if is_compiling():
        return Finished(combine(exchange, call, out))
    pending = _combine.send_combine(exchange, call, out, rows_stay)
    _mark_sums("a combine in two phases", call, pending.output)
    return pending


def find_slots(exchange: Exchange, ids: Any, layer: int, out: Any) -> Any:
    slots = _operators.find_slots(exchange._number, ids, layer)
    return slots if out is None else out.copy_(slots)


def check(exchange: Exchange) -> None:
    _operators.check(exchange._number)
