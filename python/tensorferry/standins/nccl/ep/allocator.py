"""The caller's own allocator for the memory of handles."""

from __future__ import annotations

from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from nccl.ep._library import Mirrored, struct_of

AllocFn = CFUNCTYPE(c_int, POINTER(c_void_p), c_size_t, c_void_p)
FreeFn = CFUNCTYPE(c_int, c_void_p, c_void_p)


@dataclass(kw_only=True)
class AllocConfig(Mirrored):
    """The addresses of an AllocFn and a FreeFn, which must outlive the group's handles, and their last argument."""

    _struct = struct_of(("alloc_fn", c_void_p), ("free_fn", c_void_p), ("context", c_void_p))

    alloc_fn: int = 0
    free_fn: int = 0
    context: int = 0
