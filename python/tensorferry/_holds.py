"""Keeps the memory of a registered array allocated and at its address, by making its library refuse to move it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from typing import Any, NoReturn

from tensorferry import _core
from tensorferry._errors import invalid
from tensorferry._numpy import np

# The methods by which share_memory_() and torch.multiprocessing move a storage, whether it is resizable or not.
_SHARING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_")
# Fewer than any version's c10::StorageImpl has.
_SEARCHED_BYTES = 72

# A child has no registrations, so there the tensors may move again.
os.register_at_fork(after_in_child=_core.release_storages)


def hold(array: Any) -> list[object]:
    """While the result lives, neither the array nor what it is a view of can be resized or freed."""
    holds: list[object] = []
    while array is not None:
        holds.append(array)
        if isinstance(array, np.ndarray):
            holds.append(weakref.ref(array))  # With one, resize() refuses even when told not to count references.
            array = array.base
        elif isinstance(array, memoryview):
            array = array.obj
        else:
            if hasattr(array, "untyped_storage"):
                holds.append(_hold_storage(array.untyped_storage()))
            else:
                with contextlib.suppress(TypeError, BufferError):
                    holds.append(memoryview(array))  # A bytearray or mmap that has exported its buffer stays as it is.
            break
    return holds


def _hold_storage(storage: Any) -> _core.StorageHold:
    can_be_shared = storage.device.type == "cpu" and not storage.is_shared()
    refusals = dict.fromkeys(_SHARING_METHODS if can_be_shared else (), _refuse_sharing)
    return _core.hold_storage(storage, storage._cdata + _resizable_offset(), refusals)


def _refuse_sharing(*arguments: object, **options: object) -> NoReturn:
    raise invalid("a registered tensor cannot move to shared memory; call share_memory_() before register()")


@functools.cache
def _resizable_offset() -> int:
    """Where a c10::StorageImpl keeps the flag that PyTorch checks before every resize.

    PyTorch has no call that sets it. Only Tensor.numpy() clears it, for good and for CPU tensors alone, so the flag is
    the byte which that call changes.
    """
    import ctypes

    torch = sys.modules["torch"]
    tensor = torch.empty(1, dtype=torch.uint8, device="cpu")
    storage = tensor.untyped_storage()
    before = ctypes.string_at(storage._cdata, _SEARCHED_BYTES)
    tensor.numpy()
    after = ctypes.string_at(storage._cdata, _SEARCHED_BYTES)
    offsets = [offset for offset, change in enumerate(zip(before, after, strict=True)) if change == (1, 0)]
    if len(offsets) != 1 or storage.resizable():
        raise invalid(f"PyTorch {torch.__version__} cannot be kept from resizing a tensor; use register_address()")
    return offsets[0]
