"""The few CUDA driver calls that the demo and the benchmark need, so that they run without PyTorch."""

from __future__ import annotations

import ctypes
import functools
import threading

from tensorferry import _core
from tensorferry.cli.failure import CommandFailed


class Gpu:
    """The first GPU, which each call makes current on its thread."""

    def __init__(self) -> None:
        if not _core.built_with_cuda():
            raise CommandFailed("TensorFerry was built without CUDA support")
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise CommandFailed("no CUDA driver is installed") from None
        self._context: int | None = None
        self._thread = threading.local()
        self.call("cuInit", 0)
        self._context = self.create("cuDevicePrimaryCtxRetain", 0)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), 0)
        self.name = name.value.decode()

    def call(self, function: str, *arguments: object) -> None:
        if self._context is not None and not hasattr(self._thread, "has_context"):
            self._thread.has_context = True
            self.call("cuCtxPushCurrent_v2", self._context)
        words = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
        if result := getattr(self._driver, function)(*words):
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(result, ctypes.byref(name))
            raise CommandFailed(f"{function} failed with {name.value.decode() if name.value else result}")

    def create(self, function: str, *arguments: object) -> int:
        """For the calls that give an address or a handle through their first argument."""
        result = ctypes.c_uint64()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def copy(self, destination: int, source: int, length: int) -> None:
        self.call("cuMemcpyAsync", destination, source, length, 0)
        self.call("cuStreamSynchronize", 0)


@functools.cache
def first_gpu() -> Gpu:
    return Gpu()


def why_no_gpu() -> str | None:
    try:
        first_gpu()
    except CommandFailed as error:
        return str(error)
    return None
