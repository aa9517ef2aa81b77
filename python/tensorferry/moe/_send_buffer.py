"""Arrays over an exchange's send buffers."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorferry import _core
from tensorferry._arrays import type_name
from tensorferry._errors import invalid
from tensorferry.moe._libraries import ROW_ALIGNMENT, Library, is_compiling, library_for
from tensorferry.moe._shape import natural

if TYPE_CHECKING:
    from tensorferry.moe._exchange import Exchange

Form = tuple[Sequence[int], Any]  # An array's sizes and its dtype.


class _Bytes:
    """What an array library makes an array of. The array keeps this object, which keeps the memory."""

    def __init__(self, buffer: _core.MoeSendBuffer, size: int) -> None:
        self._buffer = buffer
        interface = {"shape": (size,), "typestr": "|u1", "data": (buffer.address(), False), "version": 3}
        self.__array_interface__ = self.__cuda_array_interface__ = interface


def _is_of_torch(dtype: Any) -> bool:
    return "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype)


def _bytes_of(form: Form) -> int:
    sizes, dtype = form
    if not _is_of_torch(dtype) and np.dtype(dtype).kind not in "biufc":
        raise invalid(f"a send buffer holds numbers, not {np.dtype(dtype)}")
    itemsize: int = dtype.itemsize if _is_of_torch(dtype) else np.dtype(dtype).itemsize
    return math.prod(natural("a size", size) for size in sizes) * itemsize


def arrays_in_send_buffer(exchange: Exchange, forms: Sequence[Form]) -> list[Any]:
    if is_compiling():  # The compiler owns every array of its graph, so these are copied as any others are.
        return [sys.modules["torch"].empty(sizes, dtype=dtype, device=exchange.device) for sizes, dtype in forms]
    if len({_is_of_torch(dtype) for _, dtype in forms}) > 1:
        raise invalid("the rows and the scales of a send buffer have types of different libraries")
    library = library_for(_is_of_torch(forms[0][1]), exchange.device)
    if _is_of_torch(forms[0][1]):
        forms = [(sizes, library.dtype_for(type_name(dtype))) for sizes, dtype in forms]  # It refuses some types.
    exchange._begin_call(library)
    return hand_out(exchange, library, forms)


def hand_out(exchange: Exchange, library: Library, forms: Sequence[Form]) -> list[Any]:
    """Gives rows, and perhaps their scales, in the next send buffer."""
    lengths = [_bytes_of(form) for form in forms]
    starts = [0, lengths[0] + -lengths[0] % ROW_ALIGNMENT]
    size = natural("the size of the send buffer", starts[len(forms) - 1] + lengths[-1], 63)
    buffer = exchange._native.send_buffer(size, exchange._stream())
    whole = library.bytes_over(_Bytes(buffer, size))
    return [
        whole[start : start + length].view(dtype).reshape(tuple(sizes))
        for (sizes, dtype), start, length in zip(forms, starts, lengths, strict=False)
    ]
