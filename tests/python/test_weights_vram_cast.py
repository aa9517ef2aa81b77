"""The cast kernel gives what the CPU's cast gives."""

import ctypes

import numpy as np
import pytest

from buffers import require_gpu
from tensorferry.weights import Shard
from weight_sides import hard_floats, on_gpu, sync


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_strided_slice_is_cast_in_vram(cleanup, dtype):
    if require_gpu().name == "Fake GPU":  # Its kernels are CPU code, which reaches only VRAM made after this.
        unify = ctypes.CDLL("libcuda.so.1").fake_cuda_unify_memory
        unify(True)
        cleanup.callback(unify, False)
    values = hard_floats().reshape(256, 8, -1)  # Its slice below has more runs than one launch takes.
    expected = np.zeros((256, 7, 300), np.uint16)
    buffer, found = on_gpu(cleanup, expected, "chunked")
    for source, destination in ((values, expected), (on_gpu(cleanup, values, "chunked")[1], found)):
        stats = sync([{"w": source}], {"w": Shard(destination, (0, 1, 50), values.shape, dtype)})
    assert set(stats.paths) <= {"local", "cuda_ipc"}
    assert buffer.read().tobytes() == expected.tobytes()
