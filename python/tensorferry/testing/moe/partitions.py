"""Streams that each have SMs of their own, so that one GPU can stand for several.

A rank's blocks spin while they wait for its peers. On ordinary streams they take turns with those peers' blocks, or
keep them off the GPU altogether. CUDA's green contexts divide the SMs within this process, and change nothing else.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from typing import NamedTuple

from tensorferry.testing.failure import RunFailed
from tensorferry.testing.gpu import first_gpu
from tensorferry.testing.moe.devices import Cuda

# From cuda.h.
_RESOURCE_TYPE_SM = 1
_SPLIT_IGNORE_SM_COSCHEDULING = 1
_GREEN_CTX_DEFAULT_STREAM = 1
_STREAM_NON_BLOCKING = 1


class _Resource(ctypes.Structure):
    """CUdevResource."""

    _fields_ = (("_before", ctypes.c_uint64 * 12), ("sms", ctypes.c_uint), ("_after", ctypes.c_uint * 11))


class Partitions(NamedTuple):
    streams: tuple[int, ...]
    sms: int  # Of each stream.


class CudaOnStream(Cuda):
    """Uses a stream that PyTorch did not make."""

    def __init__(self, stream: int) -> None:
        import torch

        self._torch = torch
        self.stream = self._stream = torch.cuda.ExternalStream(stream)
        torch.cuda.set_stream(self._stream)


def _split(whole: _Resource, count: int) -> list[_Resource]:
    # The driver rounds a part up, to 8 SMs on Hopper and to 2 before it, which would leave too few for the last.
    share = whole.sms // count
    sms = share // 8 * 8 or share // 2 * 2
    # The second way gives up large thread block clusters, and so can use the SMs that the first leaves over.
    for flags in (0, _SPLIT_IGNORE_SM_COSCHEDULING):
        parts, made, rest = (_Resource * count)(), ctypes.c_uint(count), _Resource()
        with contextlib.suppress(RunFailed):
            first_gpu().call("cuDevSmResourceSplitByCount", parts, *map(ctypes.byref, (made, whole, rest)), flags, sms)
            if made.value == count:
                return list(parts)
    raise RunFailed(f"the driver cannot divide the GPU's {whole.sms} SMs into {count} parts of {sms}")


@functools.cache  # They are never destroyed, since PyTorch's allocator remembers the streams of its blocks.
def partitions(count: int) -> Partitions:
    gpu, whole = first_gpu(), _Resource()
    gpu.call("cuDeviceGetDevResource", gpu.number, ctypes.byref(whole), _RESOURCE_TYPE_SM)
    if count == 1:
        return Partitions((gpu.create("cuStreamCreate", _STREAM_NON_BLOCKING),), whole.sms)
    parts, streams = _split(whole, count), []
    for part in parts:
        description = gpu.create("cuDevResourceGenerateDesc", ctypes.byref(part), 1)
        context = gpu.create("cuGreenCtxCreate", description, gpu.number, _GREEN_CTX_DEFAULT_STREAM)
        streams.append(gpu.create("cuGreenCtxStreamCreate", context, _STREAM_NON_BLOCKING, 0))
    return Partitions(tuple(streams), parts[0].sms)
