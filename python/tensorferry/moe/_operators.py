"""Dispatch and combine as PyTorch operators. They take tensors and numbers, so a handle travels as its parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from tensorferry._errors import Error, ErrorCode
from tensorferry.moe import _combine, _dispatch, _placement
from tensorferry.moe._arrivals import ARRAYS, Handle, array_forms, leading_sizes
from tensorferry.moe._combine import CombineCall, Signals, biases_of
from tensorferry.moe._dispatch import DispatchCall
from tensorferry.moe._exchange import EXCHANGES, Exchange
from tensorferry.moe._libraries import library_of
from tensorferry.moe._shape import LAYOUTS, Shape, shape_of

# `group` is group_of(). A routing comes with its `leading` sizes and `has_weights`.
_ROUTING = "SymInt[] group, Tensor? routing, SymInt[] leading, bool has_weights"
_TOKENS = (
    f"({_ROUTING}, Tensor? x, Tensor? ids, Tensor? weights, Tensor? scales, Tensor? global_scale, str format, "
    "SymInt? rows, bool exact, bool tiled_scales, bool row_weights, SymInt sm_budget, bool zeroed)"
)
_EXACT = -5  # The place of `exact` among those.
_DISPATCH = f"{_TOKENS} -> ({', '.join(['Tensor'] * (len(ARRAYS) + 1))})"
# `dispatch_weights` is there only to receive its gradient.
_COMBINE = (
    f"({_ROUTING}, SymInt tokens, Tensor y, Tensor? weights, Tensor? dispatch_weights, Tensor? bias, "
    "Tensor? second_bias, Tensor? scales, Tensor? carry_weights, bool as_fp8, bool weighted, Tensor? signals, "
    "SymInt expected, SymInt? rows_per_signal, SymInt sm_budget) -> (Tensor, Tensor)"
)


def group_of(exchange: Exchange, shape: Shape) -> list[int]:
    sizes = [shape.ranks, shape.experts_per_rank, shape.hidden, shape.top_k, shape.max_tokens]
    return [exchange._number, *sizes, LAYOUTS.index(shape.layout), shape.alignment, shape.tokens_per_round]


def shape_in(group: Sequence[int]) -> Shape:
    ranks, experts, hidden, top_k, tokens, layout, alignment, in_round = map(int, group[1:])
    return shape_of(ranks, experts, hidden, top_k, tokens, LAYOUTS[layout], alignment, in_round)


def _exchange(number: int) -> Exchange:
    if (exchange := EXCHANGES.get(number)) is None:
        raise Error(ErrorCode.RELEASED, "the exchange is closed")
    return exchange


def _dense(tensor: Any) -> Any:
    """A compiler may give an operator another layout than the program made, and autograd gives any."""
    return None if tensor is None else tensor.contiguous()


def _dispatch_call(
    group: Sequence[int],
    routing: Any,
    leading: Sequence[int],
    has_weights: bool,
    x: Any,
    ids: Any,
    weights: Any,
    scales: Any,
    global_scale: Any,
    format: str,
    rows: int | None,
    exact: bool,
    tiled_scales: bool,
    row_weights: bool,
    sm_budget: int,
    zeroed: bool,
) -> DispatchCall:
    shape, options = shape_in(group), (global_scale, tiled_scales, row_weights, sm_budget, zeroed)
    if routing is None:
        return DispatchCall(
            _dense(x),
            _dense(ids),
            _dense(weights),
            format,
            scales,
            "exact" if exact and rows is None else rows,
            shape,
            *options,
        )
    handle = Handle(group[0], shape, x.shape[0], has_weights, routing, tuple(leading))
    return DispatchCall(_dense(x), handle, _dense(weights), format, scales, None, None, *options)


def _or_empty(tensors: Sequence[Any], like: Any) -> tuple[Any, ...]:
    """An operator has a fixed number of results."""
    return tuple(like.new_empty(0, dtype=torch.uint8) if tensor is None else tensor for tensor in tensors)


def _run_count(*arguments: Any) -> Any:
    """Inductor cannot size the output of an ordered operator by its data. So this one makes a dispatch with
    rows="exact" and gives the number of rows, and the dispatch operator that follows hands out the arrays."""
    exchange = _exchange(arguments[0][0])
    exchange._counted = _dispatch.dispatch(exchange, _dispatch_call(*arguments))
    return torch.tensor(len(exchange._counted.source_tokens), device="cpu")


def _run_dispatch(*arguments: Any) -> tuple[Any, ...]:
    exchange, call = _exchange(arguments[0][0]), _dispatch_call(*arguments)
    counted, exchange._counted = exchange._counted, None
    is_exact = arguments[_EXACT]
    arrivals = counted if is_exact and counted else _dispatch.dispatch(exchange, call)
    routing = arrivals.handle._routing
    made = None if isinstance(call.ids, Handle) else routing
    return _or_empty([*(getattr(arrivals, name) for name in ARRAYS), made], routing)


def _describe_dispatch(*arguments: Any) -> tuple[Any, ...]:
    call, shape = _dispatch_call(*arguments), shape_in(arguments[0])
    like = call.ids if call.x is None else call.x
    library = library_of(like, "x")
    if isinstance(call.ids, Handle):
        leading, routing = call.ids._leading_sizes, None
    else:
        rows: Any = call.rows
        leading, routing = leading_sizes(shape, rows), library.empty((shape._routing_bytes,), "uint8")
    arrays = []
    for form in array_forms(shape, _dispatch.wanted_by(call, _dispatch.row_form(library, call, shape.hidden)), leading):
        array: Any = form and library.empty(form.sizes, form.kind)
        arrays.append(array.swapaxes(1, 2) if form and form.is_transposed else array)
    return _or_empty([*arrays, routing], like)


def _run_combine(
    group: Sequence[int],
    routing: Any,
    leading: Sequence[int],
    has_weights: bool,
    tokens: int,
    y: Any,
    weights: Any,
    dispatch_weights: Any,
    bias: Any,
    second_bias: Any,
    scales: Any,
    carry_weights: Any,
    as_fp8: bool,
    weighted: bool,
    signals: Any,
    expected: int,
    rows_per_signal: int | None,
    sm_budget: int,
) -> tuple[Any, ...]:
    call = CombineCall(
        _dense(y),
        Handle(group[0], shape_in(group), tokens, has_weights, routing, tuple(leading)),
        _dense(weights),
        "fp8" if as_fp8 else None,
        _dense(scales),
        weighted,
        _dense(carry_weights),
        None if signals is None else Signals(signals, expected, rows_per_signal),
        sm_budget,
        biases_of((_dense(bias), _dense(second_bias))),
    )
    output = _combine.combine(_exchange(group[0]), call)
    return _or_empty((output, None) if carry_weights is None else output, y)


def _describe_combine(*arguments: Any) -> tuple[Any, ...]:
    group, _, _, _, tokens, y, _, _, _, _, scales, carry_weights, *_ = arguments
    sums = y.new_empty((tokens, y.shape[-1]), dtype=y.dtype if scales is None else torch.bfloat16)
    carried = None if carry_weights is None else carry_weights.new_empty((tokens, shape_in(group).top_k))
    return _or_empty((sums, carried), y)


def _define(name: str, schema: str, run: Any, describe: Any) -> Any:
    operator = torch.library.custom_op(f"tensorferry::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(describe)
    # All ranks must make the same operations in the same order, so a compiler may drop, move or repeat none.
    _register_effectful_op(getattr(torch.ops.tensorferry, name).default, _EffectType.ORDERED)
    return operator


count = _define(
    "count", f"{_TOKENS} -> Tensor", _run_count, lambda *_: torch.empty((), dtype=torch.int64, device="cpu")
)
dispatch = _define("dispatch", _DISPATCH, _run_dispatch, _describe_dispatch)
combine = _define("combine", _COMBINE, _run_combine, _describe_combine)
find_slots = _define(
    "find_slots",
    "(SymInt exchange, Tensor ids, SymInt layer) -> Tensor",
    lambda number, ids, layer: _placement.find_slots(_exchange(number), _dense(ids), layer, None),
    lambda number, ids, layer: ids.new_empty(ids.shape),
)
check = _define("check", "(SymInt exchange) -> ()", lambda number: _exchange(number).check(), lambda number: None)
