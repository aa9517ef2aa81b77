"""Calls libnccl_ep.so.0, and gives each dataclass its C struct."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib.util
from pathlib import Path
from typing import Any, ClassVar

MAGIC = 0xC00FFFEE
HEAD = (("size", ctypes.c_uint), ("magic", ctypes.c_uint))
_STATUSES = ("Success", "UnhandledCudaError", "SystemError", "InternalError", "InvalidArgument", "InvalidUsage")
_STATUS_NAMES = dict(enumerate((*_STATUSES, "RemoteError")))


def path() -> Path:
    """Found without importing TensorFerry, whose extension would be a second copy of its core."""
    package = importlib.util.find_spec("tensorferry")
    if package is None or package.origin is None:
        raise ImportError("this nccl.ep needs the package tensorferry")
    return Path(package.origin).parent / "libraries/nccl_ep/libnccl_ep.so.0"


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(path()))


def call(function: str, *arguments: object) -> None:
    """Passes integers as 64 bits, which serves for addresses and enums alike."""
    words = [ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments]
    if status := getattr(_library(), function)(*words):
        raise RuntimeError(f"{function} failed with nccl{_STATUS_NAMES.get(status, status)}; standard error says why")


def stream_address(stream: Any) -> int:
    if stream is None or isinstance(stream, int):
        return stream or 0
    return int(stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.__cuda_stream__()[1])


class Struct(ctypes.Structure):
    @property
    def ptr(self) -> int:
        return ctypes.addressof(self)


def struct_of(*fields: tuple[str, Any]) -> type[Struct]:
    return type("Struct", (Struct,), {"_fields_": fields})


def struct_of_tensors(*names: str) -> type[Struct]:
    return struct_of(*HEAD, *((name, ctypes.c_void_p) for name in names))


@dataclasses.dataclass
class Mirrored:
    """Copies its fields into a C struct, once. TensorRT-LLM writes to that struct, so it has NCCL-EP's private name."""

    _struct: ClassVar[type[Struct]]

    def __post_init__(self) -> None:
        self._lowpp = struct = self._struct()
        if hasattr(struct, "magic"):
            struct.size, struct.magic = ctypes.sizeof(struct), MAGIC
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is None:
                continue
            name = field.name.replace("quantization", "quant")
            setattr(struct, name, value._lowpp if isinstance(value, Mirrored) else getattr(value, "ptr", value))
            if isinstance(value, int) and (getattr(struct, name) or 0) != value:  # ctypes drops the other bits.
                raise OverflowError(f"{field.name} cannot be {value}")


def address_of(struct: Mirrored | None) -> int:
    return 0 if struct is None else struct._lowpp.ptr


class Owned:
    """An object of the library's, which lasts until destroy()."""

    def __init__(self, ptr: int) -> None:
        self._ptr = ptr

    @property
    def ptr(self) -> int:
        if not self._ptr:
            raise RuntimeError(f"the {type(self).__name__} has been destroyed")
        return self._ptr
