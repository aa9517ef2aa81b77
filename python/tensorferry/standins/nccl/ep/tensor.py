"""Describes an array to the library."""

from __future__ import annotations

import ctypes
import numbers
from ctypes import POINTER, c_int32, c_int64, c_size_t, c_uint, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np
from nccl.ep._library import HEAD, struct_of

_MAGIC = 0xCAFECAFE
# In the order of ncclDataType_t.
_TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"),
)
_DLPACK_TYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 10: "float8_e4m3fn", 12: "float8_e5m2"}

_Tensor = struct_of(
    *HEAD,
    *(("ndim", c_uint), ("datatype", c_uint), ("data", c_void_p)),
    *(("win_hdl", c_void_p), ("win_offset", c_uint64), ("sizes", POINTER(c_size_t))),
)
_DLTensor = struct_of(
    *(("data", c_void_p), ("device", c_int32 * 2), ("ndim", c_int32)),
    *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
    *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
)
_open_capsule = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _View(NamedTuple):
    address: int
    kind: str
    sizes: tuple[int, ...]
    is_dense: bool


def _is_dense(sizes: tuple[int, ...], strides: Any, step: int) -> bool:
    if not strides or 0 in sizes:
        return True
    for axis in reversed(range(len(sizes))):
        if sizes[axis] != 1 and strides[axis] != step:
            return False
        step *= sizes[axis]
    return True


def _view_of(buffer: Any) -> _View:
    if hasattr(buffer, "data_ptr"):
        kind = str(buffer.dtype).removeprefix("torch.")
        return _View(buffer.data_ptr(), kind, tuple(buffer.shape), buffer.is_contiguous())
    if interface := getattr(buffer, "__cuda_array_interface__", None):
        element, sizes = np.dtype(interface["typestr"]), tuple(interface["shape"])
        is_dense = _is_dense(sizes, interface.get("strides"), element.itemsize)
        return _View(interface["data"][0], element.name, sizes, is_dense)
    if not hasattr(buffer, "__dlpack__"):
        raise TypeError(f"a {type(buffer).__name__} has neither DLPack nor the CUDA array interface")
    capsule = buffer.__dlpack__()
    tensor = _DLTensor.from_address(_open_capsule(capsule, b"dltensor"))
    kind, sizes = _DLPACK_TYPES.get(tensor.code, "").format(tensor.bits), tuple(tensor.shape[: tensor.ndim])
    return _View((tensor.data or 0) + tensor.byte_offset, kind, sizes, _is_dense(sizes, tensor.strides, 1))


class Tensor:
    """A dense array on the GPU, which this keeps alive, or an address with a `dtype` and a `shape`."""

    def __init__(
        self,
        buffer: Any,
        *,
        dtype: int | None = None,
        shape: tuple[int, ...] | None = None,
        window: Any = None,
        window_offset: int | None = None,
    ) -> None:
        if (window is None) != (window_offset is None):
            raise ValueError("window and window_offset belong together")
        is_address = isinstance(buffer, numbers.Integral)
        if is_address != (dtype is not None) or is_address != (shape is not None):
            raise ValueError("an address needs dtype and shape, and an array takes neither")
        if dtype is None or shape is None:
            address, kind, shape, is_dense = _view_of(buffer)
            if kind not in _TYPES or not is_dense:
                raise ValueError(f"NCCL has no type {kind!r}" if is_dense else "the array is not contiguous")
            dtype = _TYPES.index(kind)
        else:
            address, buffer = int(buffer), None
        if not shape:
            raise ValueError("the array has no axis")
        self._buffer, self._sizes = buffer, tuple(shape)
        place = (0, 0) if window is None else (window.handle, window_offset)
        sizes = (c_size_t * len(shape))(*shape)
        self._struct = _Tensor(ctypes.sizeof(_Tensor), _MAGIC, len(shape), int(dtype), address, *place, sizes)

    @property
    def ptr(self) -> int:
        return self._struct.ptr

    @property
    def ndim(self) -> int:
        return len(self._sizes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._sizes

    @property
    def datatype(self) -> int:
        """The number of its ncclDataType_t."""
        return int(self._struct.datatype)

    @property
    def data(self) -> int:
        return self._struct.data or 0

    @property
    def buffer(self) -> Any:
        return self._buffer
