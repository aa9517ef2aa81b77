"""MoE ranks on the CPU, on a GPU, or on the fake driver, which runs the same kernels."""

import contextlib
import ctypes
import functools
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from buffers import require_gpu
from tensorferry import moe
from tensorferry.moe import _libraries, _send_buffer
from tensorferry.testing.gpu import first_gpu
from tensorferry.testing.moe import checks, reference
from tensorferry.testing.moe.devices import Cpu, Cuda
from tensorferry.testing.moe.group import Group
from tensorferry.testing.moe.workload import CheckedRank, Round, Workload

LAYOUTS = ("expert_major", "rank_major", "flat", "packed")
FORMATS = ("bf16", "fp8", "fp8_pow2", "fp8_ue8m0")
PATIENCE = 60


def small_shape(layout="expert_major", **changes):
    sizes = {"ranks": 2, "experts_per_rank": 3, "hidden": 128, "top_k": 3, "max_tokens": 9}
    return moe.Shape(**sizes | {"layout": layout, "alignment": 4 if layout == "packed" else 1} | changes)


def unify_memory(unify):
    ctypes.CDLL("libcuda.so.1").fake_cuda_unify_memory(unify)


def fake_count(name):
    """One of the counters in fake_cuda/controls.h."""
    read = getattr(ctypes.CDLL("libcuda.so.1"), f"fake_cuda_{name}")
    read.restype = ctypes.c_uint64
    return read()


class Emulated(Cpu):
    name = "cuda:0"

    def __init__(self):
        unify_memory(True)
        self._gpu = first_gpu()
        self._gpu.call("cuCtxPushCurrent_v2", self._gpu.create("cuDevicePrimaryCtxRetain", 0))
        self.stream = self._gpu.create("cuStreamCreateWithPriority", 1, 0)
        self._gpu.create("cuCtxPopCurrent_v2")
        _send_buffer.library_for = lambda is_torch, _: _libraries.library_for(
            is_torch, "cpu"
        )  # NumPy reaches its VRAM.

    def copy(self, destination, source):
        self._gpu.call("cuMemcpyAsync", destination.ctypes.data, source.ctypes.data, source.nbytes, self.stream)

    def write(self, array, values):
        self.synchronize()
        array[...] = values

    def synchronize(self):
        self._gpu.call("cuStreamSynchronize", self.stream)

    def capture(self, work):
        graph = ctypes.c_uint64()
        self._gpu.call("cuStreamBeginCapture_v2", self.stream, 0)
        try:
            work()
        finally:
            self._gpu.call("cuStreamEndCapture", self.stream, ctypes.byref(graph))
        return functools.partial(self._gpu.call, "cuGraphLaunch", graph.value, self.stream)


@contextlib.contextmanager
def using_device(kind):
    if kind == "cpu":
        yield Cpu
    elif require_gpu().name != "Fake GPU":
        import torch

        with torch.cuda.stream(torch.cuda.current_stream()):  # Puts it back afterwards.
            yield Cuda
    elif platform.machine() != "x86_64":
        pytest.skip("the fake driver runs kernels on x86-64 only")
    else:
        try:
            yield Emulated
        finally:
            unify_memory(False)


class _Abandoned(Exception):
    pass


class _ThreadedRank(CheckedRank):
    def die(self):
        raise _Abandoned


class InThread:
    """Stands in for a Worker. On a GPU that gives each rank a stream, and all run at once."""

    def __init__(self, *arguments):
        self._thread = ThreadPoolExecutor(1)
        self._calls = []
        self._rank = self._thread.submit(_ThreadedRank, *arguments).result()

    def begin(self, method, *arguments):
        self._calls.append(self._thread.submit(getattr(self._rank, method), *arguments))

    def result(self):
        calls, self._calls = self._calls, []
        return [None, *(call.result() for call in calls)][-1]

    def kill(self):
        self._thread.shutdown()
        self._rank.exchange.close()


def new_group(cleanup, device, workload, members=None, *, processes=False, **options):
    options = {"timeout": PATIENCE, "log": "error", "sm_budget": 3 if device is Emulated else 12} | options
    group = cleanup.enter_context(Group(workload, device, *([] if processes else [InThread]), **options))
    group.admit(range(workload.shape.ranks) if members is None else members)
    return group


def scenario_runner(workers):
    """For a fixture. Yields a function that has every worker's rank run() a scenario, and ends them afterwards."""

    def run(*arguments):
        for worker in workers:
            worker.begin("run", *arguments)
        assert [worker.result() for worker in workers] == ["passed"] * len(workers)

    yield run
    for worker in workers:
        worker.kill()


def at_once(*actions):
    with ThreadPoolExecutor(len(actions)) as threads:
        return [call.result() for call in [threads.submit(action) for action in actions]]


class Lockstep:
    """Ranks on one thread and one stream: all send, then all receive."""

    def __init__(self, cleanup, device, shape, *, connect=True, members=None, **options):
        self.device, self.shape, self._cleanup = device, shape, cleanup
        self.store = cleanup.enter_context(moe.StoreServer())
        self._kept = []  # NumPy frees memory at once, whatever the fake driver's stream still has to do.
        cleanup.callback(self._kept.clear)
        self._seed = 0
        self.ranks = [self.new_rank(rank, **options) for rank in members or range(shape.ranks)]
        if connect:
            at_once(*(rank.connect for rank in self.ranks))

    def new_rank(self, rank, shape=None, **options):
        usual = {"store": self.store, "timeout": PATIENCE, "log": "error", "sm_budget": 3, "stream": self.device.stream}
        exchange = moe.Exchange(rank, shape or self.shape, device=self.device.name, **usual | options)
        return self._cleanup.enter_context(exchange)

    def keep(self, value):
        self._kept.append(value)
        return value

    def upload(self, arrays):
        return self.keep([self.device.upload(array) for array in arrays])

    def new_batches(self, **workload):
        self._seed += 1
        return [Workload(self.shape, **workload).batch(Round(self._seed), rank) for rank in range(len(self.ranks))]

    def send_dispatch(self, batches, **keywords):
        pairs = zip(self.ranks, batches, strict=True)
        return self.keep([rank.send_dispatch(*self.upload(batch), **keywords) for rank, batch in pairs])

    def dispatch(self, batches, **keywords):
        return self.receive(self.send_dispatch(batches, **keywords))

    @staticmethod
    def receive(pending):
        return [each.receive() for each in pending]

    def deliveries(self, batches):
        return [reference.Delivery(self.shape, rank, dict(enumerate(batches))) for rank in range(len(self.ranks))]

    def filled(self, array, delivery):
        """What the array holds for the rows that tokens fill."""
        values = self.device.read(array)
        leading_axes = 1 if self.shape.layout in ("flat", "packed") else 2
        return values.reshape(-1, *values.shape[leading_axes:])[delivery.places]

    def check_arrivals(self, arrivals, batches, format="bf16"):
        """Gives the experts' answers."""
        answers = []
        for got, delivery in zip(arrivals, self.deliveries(batches), strict=True):
            checks.check_arrivals(self.device, got, delivery, format)
            answers.append(checks.answers_in_place(delivery, got.rows.shape))
        return self.upload(answers)

    def send_combine(self, answers, arrivals):
        triples = zip(self.ranks, answers, arrivals, strict=True)
        return self.keep([rank.send_combine(y, got.handle) for rank, y, got in triples])

    def check_sums(self, sums, batches):
        for got, batch in zip(sums, batches, strict=True):
            expected = reference.combined(self.shape, batch, range(len(self.ranks)))
            np.testing.assert_array_equal(self.device.read(got), expected)

    def finish(self, arrivals, batches, format="bf16"):
        answers = self.check_arrivals(arrivals, batches, format)
        self.check_sums(self.receive(self.send_combine(answers, arrivals)), batches)

    def run_rounds(self, batches=None, format="bf16", **keywords):
        batches = batches or self.new_batches()
        self.finish(self.dispatch(batches, format=format, **keywords), batches, format)
        for rank in self.ranks:
            rank.check()

    def states(self, rank):
        self.device.synchronize()
        return [report.state.name for report in self.ranks[rank].ranks()]
