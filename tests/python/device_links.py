"""Agents whose kernels use memory views, on a GPU or on the fake driver. See tests/kernels/device_link.cu."""

import ctypes
import enum
import functools
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import nixl
import numpy as np

import tensorferry
from buffers import MIB, Buffer, noise
from moe_harness import unify_memory
from tensorferry.testing.gpu import first_gpu

ROOT = Path(__file__).parents[2]
LENGTH = 2 * MIB
OK, IN_PROGRESS, BAD_ARGUMENT, TIMEOUT, FAILED = range(5)  # tensorferry::device::Status
NIXL_SUCCESS, NIXL_IN_PROG, NIXL_ERR_BACKEND = 0, 1, -3
THREAD, WARP, BLOCK = LEVELS = range(3)

Kind = enum.IntEnum("Kind", "PUT PUT_AND_POLL ADD SIGNAL WAIT FLUSH POINTER PUT_FROM_ADDRESS", start=0)


class Step(NamedTuple):
    kind: Kind
    level: int = THREAD
    window: int = 0
    offset: int = 0
    operand: int = 0
    length: int = 0
    repeats: int = 1
    result: int = 0


def nvcc(source, *options):
    """With the wheel's headers, of which a program for NIXL gets only NIXL's folder. Other builds have the tree's."""
    installed = Path(tensorferry.__file__).with_name("include")
    own = installed / "tensorferry/nixl" if source.parent.name == "kernels" else installed
    folders = [own] if own.exists() else [ROOT / "include", ROOT / "compat/include"]
    command = ["nvcc", "-arch=sm_80", "-Werror=all-warnings", *(f"-I{folder}" for folder in folders), source, *options]
    subprocess.run(command, check=True)


def compile_kernel():
    with tempfile.NamedTemporaryFile() as image:
        nvcc(ROOT / "tests/kernels/device_link.cu", "-std=c++17", "-fatbin", "-o", image.name)
        return Path(image.name).read_bytes()


_NAME = ctypes.create_string_buffer(b"test_device_link")  # The fake driver keeps the pointer.


@functools.cache
def _kernel():
    gpu = first_gpu()
    module = gpu.create("cuModuleLoadData", b"" if gpu.name == "Fake GPU" else compile_kernel())
    return gpu.create("cuModuleGetFunction", module, _NAME)


class Side:
    """A NIXL agent with one registered buffer. Its methods take and give plain values, so they work in a Worker too."""

    def __init__(self, name, kind, seed):
        self._gpu = first_gpu()
        if self._gpu.name == "Fake GPU":
            unify_memory(True)
        self.agent = nixl.nixl_agent(name)
        self.buffer = Buffer(kind, LENGTH)
        self.buffer.write(initial_bytes(seed))
        self._registered = self.agent.register_memory([(self.buffer.address, LENGTH, 0, "")], "VRAM")
        self._stream = self._gpu.create("cuStreamCreateWithPriority", 1, 0)
        self._steps = Buffer("pinned", MIB)
        self.views = []

    def call(self, method, *arguments):
        return getattr(self, method)(*arguments)

    def introduction(self):
        return self.agent.get_agent_metadata(), self.buffer.address

    def meet(self, metadata, address):
        """Gives the entry of a remote view for the peer's whole buffer."""
        name = self.agent.add_remote_agent(metadata)
        return address, LENGTH, 0, name.decode() if isinstance(name, bytes) else name

    def open(self, entries):
        _kernel()  # Loading it would wait for kernels that run.
        local = self.agent.get_xfer_descs([(self.buffer.address, LENGTH, 0)], "VRAM")
        self.views.append(self.agent.prep_mem_view(local))
        self.views.append(self.agent.prep_mem_view(self.agent.get_remote_descs(entries, "VRAM")))

    def release(self):
        while self.views:
            self.agent.release_mem_view(self.views.pop())

    def run(self, *steps):
        self._steps.write(np.array(steps, np.uint64).view(np.uint8))
        program = ctypes.create_string_buffer(struct.pack("4Q", *self.views[-2:], self._steps.address, len(steps)))
        launch = struct.pack("7IQQI4x", 1, 1, 1, 64, 1, 1, 0, self._stream, 0, 0)
        self._gpu.call("cuLaunchKernelEx", launch, _kernel(), (ctypes.c_void_p * 1)(ctypes.addressof(program)), 0)
        self._gpu.call("cuStreamSynchronize", self._stream)
        return self._steps.read(0, 64 * len(steps)).view(np.int64)[7::8].tolist()

    def contents(self):
        return self.buffer.read()

    def deregister(self):
        self.agent.deregister_memory(self._registered)

    def replace_memory(self, seed):
        self.buffer.unmap_chunks([0])
        self.buffer.map_chunks([0])
        self.buffer.write(initial_bytes(seed))

    def close(self):
        self.release()
        del self.agent
        if self._gpu.name == "Fake GPU":
            unify_memory(False)


WORDS = 64  # So many bytes at the start of each buffer are zeros, for signals.


def initial_bytes(seed):
    values = noise(seed, LENGTH)
    values[:WORDS] = 0
    return values
