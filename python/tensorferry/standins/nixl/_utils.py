"""The raw-memory helpers that NIXL's examples and tests use."""

from __future__ import annotations

import ctypes

__all__ = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]

_libc = ctypes.CDLL(None)


def malloc_passthru(size: int) -> int:
    address = ctypes.c_void_p()
    if _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(4096), ctypes.c_size_t(size)) != 0:
        raise MemoryError(f"cannot allocate {size} bytes")
    ctypes.memset(address, 0, size)
    return address.value or 0


def free_passthru(addr: int) -> None:
    _libc.free(ctypes.c_void_p(addr))


def ba_buf(addr: int, size: int) -> None:
    ctypes.memset(addr, 0xBA, size)


def verify_transfer(addr1: int, addr2: int, size: int) -> None:
    if _libc.memcmp(ctypes.c_void_p(addr1), ctypes.c_void_p(addr2), ctypes.c_size_t(size)) != 0:
        raise RuntimeError(f"the {size} bytes at {addr1:#x} and {addr2:#x} differ")
