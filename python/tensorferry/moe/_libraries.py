"""Reads and makes arrays in the caller's own library, without importing it."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry._arrays import type_name
from tensorferry._errors import invalid
from tensorferry.moe._plans import READERS

ROW_ALIGNMENT = 16
Recipe = tuple[Any, ...]


class Library:
    """One library on one device. Types go by PyTorch's names."""

    def empty(self, shape: tuple[int, ...], kind: str) -> Any:
        raise NotImplementedError

    def recipe(self, shape: tuple[int, ...], kind: str, is_transposed: bool = False) -> Recipe:
        """For arrays that are made again and again. A transposed one has its last two axes swapped."""
        return shape, kind, is_transposed

    def allocator(self) -> Callable[..., Any]:
        """Makes an array from the items of a recipe. It depends on the thread's state, so ask anew in each call."""
        return self._allocate

    def _allocate(self, shape: tuple[int, ...], kind: str, is_transposed: bool) -> Any:
        return self.empty(shape, kind).swapaxes(-1, -2) if is_transposed else self.empty(shape, kind)

    def clear(self, array: Any) -> None:
        """For an array without gaps."""
        array[...] = 0

    def bytes_over(self, memory: Any) -> Any:
        """For an object with the array interfaces of NumPy and of CUDA."""
        raise NotImplementedError

    def dtype_for(self, kind: str) -> Any:
        raise NotImplementedError

    def kind_of(self, array: Any) -> str:
        raise NotImplementedError

    def has_kind(self, array: Any, kinds: tuple[str, ...]) -> bool:
        raise NotImplementedError

    def byte_strides(self, array: Any) -> tuple[int, ...]:
        raise NotImplementedError

    def is_dense(self, array: Any) -> bool:
        raise NotImplementedError

    def address(self, array: Any) -> int:
        raise NotImplementedError

    def stream(self) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def check_form(self, name: str, array: Any, kinds: tuple[str, ...], shape: tuple[int | None, ...]) -> None:
        """None in `shape` is any size, and no `kinds` is any type of number."""
        if (theirs := library_of(array, name)) is not self:
            raise invalid(f"{name} is {theirs}, but must be {self} like the other arrays")
        if not self.has_kind(array, kinds):
            raise invalid(f"{name} has the type {self.kind_of(array)}; it must be {' or '.join(kinds) or 'a number'}")
        found = array.shape
        if found != shape and (
            len(found) != len(shape) or any(size not in (None, has) for size, has in zip(shape, found, strict=True))
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise invalid(f"{name} has the shape {list(found)}; it must be [{expected}]")

    def check(
        self, name: str, array: Any, kinds: tuple[str, ...], shape: tuple[int | None, ...], *, written: bool = False
    ) -> int:
        """Gives the address of a dense array that passes check_form()."""
        self.check_form(name, array, kinds, shape)
        if not self.is_dense(array):
            raise invalid(f"{name} is not contiguous")
        if written and isinstance(array, np.ndarray) and not array.flags.writeable:
            raise invalid(f"{name} is read-only")
        return self.address(array)


class _Torch(Library):
    address: Any = operator.methodcaller("data_ptr")  # Without a Python frame.

    def __init__(self, device: Any) -> None:
        self._torch = sys.modules["torch"]
        self._device = device
        self._gpu = device.index if device.type == "cuda" else None
        if device.type not in ("cpu", "cuda"):
            raise invalid(f"tensors on {device} cannot be exchanged")
        READERS[self._torch.Tensor] = operator.attrgetter("device", "dtype", "shape"), self._torch.Tensor.stride
        self._state = self._torch._C
        # What PyTorch's own generated code allocates with. It skips the dispatcher, which is most of the time.
        self._allocate_directly = getattr(self._state._dynamo.guards, f"_empty_strided_{device.type}", None)

    def __str__(self) -> str:
        return f"a PyTorch tensor on {self._device}"

    def empty(self, shape: tuple[int, ...], kind: str) -> Any:
        return self._torch.empty(shape, dtype=self.dtype_for(kind), device=self._device)

    def recipe(self, shape: tuple[int, ...], kind: str, is_transposed: bool = False) -> Recipe:
        sizes = [int(size) for size in shape]
        strides = [1] * len(sizes)
        for axis in range(len(sizes) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(sizes[axis], 1)
        if is_transposed:
            sizes[-2:], strides[-2:] = (sizes[-1], sizes[-2]), (strides[-1], strides[-2])
        return tuple(sizes), tuple(strides), self.dtype_for(kind)

    def allocator(self) -> Callable[..., Any]:
        state = self._state
        # Only the dispatcher shows a tensor to a dispatch mode, fills it for determinism, or goes to another GPU.
        if (
            state._len_torch_dispatch_stack()
            or state._get_deterministic_algorithms()
            or (self._gpu is not None and state._cuda_getDevice() != self._gpu)
        ):
            return self._allocate_strided
        return self._allocate_directly or self._allocate_strided

    def _allocate_strided(self, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        return self._torch.empty_strided(sizes, strides, dtype=dtype, device=self._device)

    def clear(self, array: Any) -> None:
        array.as_strided((array.numel(),), (1,)).view(self._torch.uint8).zero_()  # Packed types have no zero_().

    def check(
        self, name: str, array: Any, kinds: tuple[str, ...], shape: tuple[int | None, ...], *, written: bool = False
    ) -> int:
        # The usual case first, since the host's time for an eager call counts in microseconds.
        is_usual = type(array) is self._torch.Tensor and array.shape == shape and array.device == self._device
        if is_usual and type_name(array.dtype) in kinds and array.is_contiguous():
            address: int = array.data_ptr()
            return address
        return super().check(name, array, kinds, shape, written=written)

    def bytes_over(self, memory: Any) -> Any:
        if self._gpu is None:
            return self._torch.from_numpy(np.asarray(memory))
        return self._torch.as_tensor(memory, device=self._device)

    def dtype_for(self, kind: str) -> Any:
        if kind.startswith(("qint", "quint")):  # Made directly, such a tensor would lack its quantiser.
            raise invalid(f"tensors of the type {kind} cannot be exchanged")
        return getattr(self._torch, kind)

    def kind_of(self, array: Any) -> str:
        return type_name(array.dtype)

    def has_kind(self, array: Any, kinds: tuple[str, ...]) -> bool:
        return not kinds or type_name(array.dtype) in kinds

    def byte_strides(self, array: Any) -> tuple[int, ...]:
        return tuple(stride * array.itemsize for stride in array.stride())

    def is_dense(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def stream(self) -> int:
        # As PyTorch's own generated code asks for it. current_stream() makes an object, which takes microseconds.
        return 0 if self._gpu is None else int(self._torch._C._cuda_getCurrentRawStream(self._gpu))

    def is_capturing(self) -> bool:
        return self._device.type == "cuda" and bool(self._torch.cuda.is_current_stream_capturing())


class _NumPy(Library):
    """It has neither BF16 nor FP8, so unsigned integers hold their bits."""

    def __str__(self) -> str:
        return "a NumPy array"

    def dtype_for(self, kind: str) -> np.dtype[Any]:
        return np.dtype({"bfloat16": "uint16", "float8_e4m3fn": "uint8"}.get(kind, kind))

    def empty(self, shape: tuple[int, ...], kind: str) -> Any:
        array = np.empty(shape, self.dtype_for(kind))
        if array.ctypes.data % ROW_ALIGNMENT == 0:
            return array
        padded = np.empty(math.prod(shape) * array.itemsize + ROW_ALIGNMENT, np.uint8)
        return padded[-padded.ctypes.data % ROW_ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(shape)

    def bytes_over(self, memory: Any) -> Any:
        return np.asarray(memory)

    def kind_of(self, array: Any) -> str:
        name = array.dtype.name if array.dtype.isnative else array.dtype.str
        return str({"uint16": "bfloat16", "uint8": "float8_e4m3fn"}.get(name, name))

    def has_kind(self, array: Any, kinds: tuple[str, ...]) -> bool:
        kind = self.kind_of(array)
        if not kinds:
            return array.dtype.kind in "biufc" or kind in ("bfloat16", "float8_e4m3fn")
        return kind in kinds or array.dtype.name in kinds

    def byte_strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.strides)

    def is_dense(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def address(self, array: Any) -> int:
        return int(array.__array_interface__["data"][0])


class _CuPy(_NumPy):
    def __init__(self, device: int) -> None:
        self._cupy = sys.modules["cupy"]
        self._device = device
        READERS[self._cupy.ndarray] = (operator.attrgetter("device.id", "dtype", "shape", "strides"),)

    def __str__(self) -> str:
        return f"a CuPy array on GPU {self._device}"

    def empty(self, shape: tuple[int, ...], kind: str) -> Any:
        with self._cupy.cuda.Device(self._device):
            return self._cupy.empty(shape, self.dtype_for(kind))

    def bytes_over(self, memory: Any) -> Any:
        with self._cupy.cuda.Device(self._device):
            return self._cupy.asarray(memory)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self._device).ptr)

    def is_capturing(self) -> bool:
        return self.stream() != 0 and bool(self._cupy.cuda.get_current_stream(self._device).is_capturing())


READERS[np.ndarray] = (operator.attrgetter("dtype", "shape", "strides", "flags.writeable"),)
_NUMPY = _NumPy()
_torch_on = functools.cache(_Torch)
_cupy_on = functools.cache(_CuPy)


def library_of(array: Any, name: str) -> Library:
    if hasattr(array, "data_ptr"):
        return _torch_on(array.device)
    if isinstance(array, np.ndarray):
        return _NUMPY
    if hasattr(getattr(array, "data", None), "ptr"):
        return _cupy_on(array.device.id)
    raise TypeError(f"{name} must be a PyTorch, NumPy or CuPy array, not {type(array).__name__}")


def library_for(is_torch: bool, device: str) -> Library:
    """On a GPU, NumPy's types are CuPy's."""
    if is_torch:
        return _torch_on(sys.modules["torch"].device(device))
    if device == "cpu":
        return _NUMPY
    if "cupy" not in sys.modules:
        raise invalid("on a GPU a send buffer takes PyTorch's types, or NumPy's once CuPy is imported")
    return _cupy_on(int(device.removeprefix("cuda:")))


def is_compiling() -> bool:
    """True while torch.compile traces the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_traced(*arrays: Any) -> bool:
    """Whether PyTorch must see a call on these arrays: to compile it, or to record it for a gradient."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(arrays[0], torch.Tensor):
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    if torch.is_grad_enabled():
        for array in arrays:
            if array is not None and getattr(array, "requires_grad", False):
                return True
    return False


def library_in_use(gpu: int) -> Library:
    """Whose current stream to take, before any array has shown it."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return _torch_on(torch.device("cuda", gpu))
    return _cupy_on(gpu) if "cupy" in sys.modules else _NUMPY
