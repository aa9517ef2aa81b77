"""One rank of a program that uses nccl.ep, on a GPU or the fake driver. It needs neither PyTorch nor NCCL."""

import contextlib
import ctypes
import mmap
import os
import re
import sys
import tempfile
import traceback
from types import SimpleNamespace

import numpy as np

from tensorferry import moe
from tensorferry._standin_paths import STANDINS
from tensorferry.testing.gpu import first_gpu
from tensorferry.testing.moe import reference

sys.path.insert(0, str(STANDINS))
from nccl import ep

sys.path.remove(str(STANDINS))

# NumPy holds BF16 as uint16.
NCCL_TYPES = {"uint8": 1, "int32": 2, "int64": 4, "float16": 6, "float32": 7, "uint16": 9}
E4M3 = 10
UNWRITTEN = 0x5A


class Comm(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int), ("ranks", ctypes.c_int), ("board", ctypes.c_void_p))

    @property
    def ptr(self):
        return ctypes.addressof(self)


class OnGpu(ep.Tensor):
    def __init__(self, owner, values, dtype=None):
        self._owner, self._like = owner, values
        address = owner.gpu.create("cuMemAlloc_v2", max(values.nbytes, 1))
        owner.cleanup.callback(owner.gpu.call, "cuMemFree_v2", address)
        super().__init__(address, dtype=dtype or NCCL_TYPES[values.dtype.name], shape=values.shape)
        self.write(values)

    def _copy(self, destination, source):
        if self._like.nbytes:
            self._owner.gpu.call("cuMemcpyAsync", destination, source, self._like.nbytes, self._owner.stream)
        self._owner.synchronize()

    def write(self, values):
        values = np.ascontiguousarray(values, self._like.dtype)
        self._copy(self.data, values.ctypes.data)

    def read(self):
        values = np.empty(self._like.shape, self._like.dtype)
        self._copy(values.ctypes.data, self.data)
        return values


class Rank:
    def __init__(self, rank, ranks, fake_nccl, board):
        self.rank, self.ranks, self.gpu = rank, ranks, first_gpu()
        if self.gpu.name == "Fake GPU":
            ctypes.CDLL("libcuda.so.1").fake_cuda_unify_memory(True)
        self.stream = self.gpu.create("cuStreamCreateWithPriority", 1, 0)
        self._nccl = ctypes.CDLL(fake_nccl)
        with open(board, "r+b") as file:
            self._board = ctypes.c_char.from_buffer(mmap.mmap(file.fileno(), 0))
        self.comm = Comm(rank, ranks, ctypes.addressof(self._board))

    def run(self, scenario, *arguments):
        try:
            with contextlib.ExitStack() as self.cleanup:
                scenario(self, *arguments)
                self.barrier()
        except Exception:
            return traceback.format_exc()
        return "passed"

    def synchronize(self):
        self.gpu.call("cuStreamSynchronize", self.stream)

    def barrier(self):
        self.synchronize()
        self._nccl.fake_nccl_barrier(ctypes.byref(self.comm))

    def capture(self, work):
        graph = ctypes.c_uint64()
        self.gpu.call("cuStreamBeginCapture_v2", self.stream, 0)
        work()
        self.gpu.call("cuStreamEndCapture", self.stream, ctypes.byref(graph))
        is_fake = self.gpu.name == "Fake GPU"
        runnable = graph.value if is_fake else self.gpu.create("cuGraphInstantiateWithFlags", graph.value, 0)
        return lambda: self.gpu.call("cuGraphLaunch", runnable, self.stream)

    def upload(self, values, dtype=None):
        return OnGpu(self, values, dtype)

    def empty(self, shape, kind, dtype=None):
        values = np.empty(shape, kind)
        values.view(np.uint8).fill(UNWRITTEN)
        return self.upload(values, dtype)

    def shape(self, layout, **changes):
        sizes = {"ranks": self.ranks, "experts_per_rank": 3, "hidden": 512, "top_k": 3, "max_tokens": 6}
        return moe.Shape(**sizes | {"layout": layout, "alignment": 4 if layout == "packed" else 1} | changes)

    def group(self, shape, **changes):
        fields = {
            "algorithm": ep.Algorithm(shape.layout in ("flat", "packed")),
            "num_experts": shape.ranks * shape.experts_per_rank,
            "max_dispatch_tokens_per_rank": shape.max_tokens,
            "max_token_bytes": 2 * shape.hidden,
            "max_num_sms": 2,
        }
        group = ep.Group.create(self.comm, ep.GroupConfig(**fields | changes))
        self.cleanup.callback(group.destroy)
        return group

    def handle(self, group, shape, ids, **options):
        layout = ep.Layout["EXPERT_MAJOR" if shape.layout == "packed" else shape.layout.upper()]
        config = ep.HandleConfig(dispatch_output_per_expert_alignment=shape.alignment)
        handle = group.create_handle(layout, ids, config=config, stream=self.stream, **options)
        self.cleanup.callback(handle.destroy)
        return handle

    def case(self, shape, seed, tokens=(6, 4, 0), sources=None):
        """This rank's batch on the GPU, and what it must get. Every rank works out the batches of all."""
        random = np.random.default_rng(seed)
        batches = [reference.random_batch(shape, random, tokens[(rank + seed) % 3]) for rank in range(self.ranks)]
        delivery = reference.Delivery(shape, self.rank, {rank: batches[rank] for rank in sources or range(self.ranks)})
        batch = batches[self.rank]
        return SimpleNamespace(
            batch=batch, delivery=delivery, **{name: self.upload(values) for name, values in batch._asdict().items()}
        )

    def c(self, function, *arguments):
        """For what nccl.ep does not offer."""
        ep._library.call(function, *arguments)

    @contextlib.contextmanager
    def refused(self, status, cause):
        """The cause is in the library's log."""
        with tempfile.TemporaryFile("w+") as log, os.fdopen(os.dup(2)) as before:
            os.dup2(log.fileno(), 2)
            try:
                yield
                failure = "no failure"
            except RuntimeError as error:
                failure = str(error)
            finally:
                os.dup2(before.fileno(), 2)
            log.seek(0)
            logged = log.read()
        assert re.search(status, failure) and re.search(cause, logged), (status, cause, failure, logged)
