"""Finds the memory of the caller's arrays, without copying them or importing their libraries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _core
from tensorferry._errors import invalid


class Extent(NamedTuple):
    address: int
    length: int
    read_only: bool
    owner: object  # Keeps the memory allocated and in place.


def extent_of(array: Any) -> Extent:
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject:
            raise invalid("an array of Python objects cannot be registered")
        length = _dense_length(array.shape, array.strides, array.itemsize)
        return Extent(array.ctypes.data, length, not array.flags.writeable, array)
    if hasattr(array, "data_ptr"):  # PyTorch, whose DLPack export refuses parameters and tensors on other devices.
        length = _dense_length(array.shape, array.stride(), 1) * array.element_size()
        return Extent(array.data_ptr(), length, False, (array, array.untyped_storage()))
    if hasattr(getattr(array, "data", None), "ptr"):  # CuPy, whose DLPack export does work on a stream.
        return Extent(array.data.ptr, _dense_length(array.shape, array.strides, array.itemsize), False, array)
    if hasattr(array, "__dlpack__"):
        address, item_size, shape, strides = _core.describe_dlpack(array)
        return Extent(address, _dense_length(shape, strides, 1) * item_size, False, array)
    try:
        view = memoryview(array)
    except TypeError:
        raise TypeError(f"cannot register a {type(array).__name__}: it is not an array or a buffer") from None
    return extent_of(np.asarray(view))


def _dense_length(shape: Sequence[int], strides: Sequence[int], unit: int) -> int:
    """The axes may be in any order, as in the permuted views that engines keep of their caches."""
    if math.prod(shape) == 0:
        return 0
    length = unit
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != length:
            raise invalid(
                f"an array of shape {tuple(shape)} and strides {tuple(strides)} is not one dense range; "
                "register the array that it is a view of"
            )
        length *= size
    return length


def stream_handle(stream: Any, argument: str) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    raise TypeError(f"`{argument}` must be a PyTorch or CuPy stream or a cudaStream_t as an int, not {stream!r}")
