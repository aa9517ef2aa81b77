"""The rate of VRAM that cannot be copied in one step, on an idle GPU and beside a model. Needs PyTorch, a GPU and UCX.

A transfer moves 1 GiB in shuffled pieces between two processes. The model's products run in the owner's. The two take
turns on one GPU, which two hosts do not.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tensorferry
from tensorferry._transfer import Direction
from tensorferry.testing.bench.model_load import ModelLoad
from tensorferry.testing.worker import Worker

LENGTH = 1 << 30
SECONDS = 0.5

DIRECTIONS: tuple[Direction, ...] = ("read", "write")


class Case(NamedTuple):
    paths: str
    allocator: str  # PyTorch's name for it.
    pieces: Sequence[int]


CASES = (
    Case("ucx", "native", (512, 4096, 32768, 2 << 20)),
    Case("tcp", "native", (512, 4096, 32768, 2 << 20)),
    Case("shm", "native", (512, 4096, 32768, 2 << 20)),
    Case("cuda_ipc,shm", "cudaMallocAsync", (512, 4096, 32768, 2 << 20)),
)


class Process:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        generator = torch.Generator("cuda").manual_seed(1)
        self._pattern = torch.randint(1, 256, (LENGTH,), dtype=torch.uint8, device="cuda", generator=generator)
        self._pool = torch.empty_like(self._pattern)
        self._load: ModelLoad | None = None

    def start(self, name: str, paths: str) -> bytes:
        self._agent = tensorferry.Agent(name, paths=paths, bind="127.0.0.1", log="error")
        self._region = self._agent.register(self._pool)
        return self._agent.metadata()

    def connect(self, metadata: bytes) -> None:
        self._peer = self._agent.add_peer(metadata)

    def close(self) -> None:
        self._agent.close()

    def set_load(self, name: str) -> None:
        if self._load:
            self._load.stop()
        self._load = None if name == "idle" else ModelLoad(name)

    def take_pace(self) -> float | None:
        return self._load.take_pace() if self._load else None

    def fill(self, is_source: bool) -> None:
        self._pool.copy_(self._pattern) if is_source else self._pool.zero_()
        self._torch.cuda.current_stream().synchronize()

    def _orders(self, piece: int) -> list[Any]:
        """The destinations, and the sources."""
        return [np.random.default_rng(seed).permutation(LENGTH // piece) for seed in (1, 2)]

    def is_right(self, piece: int) -> bool:
        destinations, sources = (self._torch.from_numpy(order).cuda() for order in self._orders(piece))
        return bool(self._pool.view(-1, piece)[destinations].equal(self._pattern.view(-1, piece)[sources]))

    def prepare(self, direction: Direction, piece: int) -> None:
        local = self._agent.prepare(self._region.blocks(piece))
        remote = self._peer.prepare(self._peer.regions[0].blocks(piece))
        orders = self._orders(piece)
        local_order, remote_order = orders if direction == "read" else orders[::-1]
        self._transfer = self._agent.make_transfer(direction, local, remote, local_order, remote_order)

    def run(self, seconds: float) -> list[float]:
        times: list[float] = []
        while not times or sum(times) < seconds:
            start = time.perf_counter()
            self._transfer.post().wait()
            times.append(time.perf_counter() - start)
        return times


@contextlib.contextmanager
def connected(paths: str, owner: Worker, initiator: Worker) -> Iterator[None]:
    metadata = owner.call("start", "owner", paths)
    initiator.call("start", "initiator", paths)
    initiator.call("connect", metadata)
    yield
    for worker in (initiator, owner):
        worker.call("close")


def measure(owner: Worker, initiator: Worker, direction: Direction, piece: int, undisturbed: float | None) -> str:
    """GB/s, and how many ms longer the model took for each GB."""
    destination, source = (initiator, owner) if direction == "read" else (owner, initiator)
    source.call("fill", True)
    initiator.call("prepare", direction, piece)
    initiator.call("run", SECONDS / 5)
    destination.call("fill", False)
    owner.call("take_pace")
    times = initiator.call("run", SECONDS)
    pace = owner.call("take_pace")
    if not destination.call("is_right", piece):
        raise SystemExit(f"a {direction} in pieces of {piece} bytes left wrong bytes")
    figures = f"{LENGTH / statistics.median(times) / 1e9:6.1f}"
    if not (pace and undisturbed):
        return figures
    return f"{figures} ({(1 - pace / undisturbed) * statistics.mean(times) * 1e3 / (LENGTH / 1e9):.2f} ms/GB)"


def report(case: Case, owner: Worker, initiator: Worker) -> None:
    with connected(case.paths, owner, initiator):
        for load in ("idle", "prefill"):
            owner.call("set_load", load)
            time.sleep(0 if load == "idle" else SECONDS)  # A GPU's clock falls as it gets hot.
            owner.call("take_pace")
            time.sleep(0 if load == "idle" else SECONDS)
            undisturbed = owner.call("take_pace")
            for piece in case.pieces:
                rates = (measure(owner, initiator, direction, piece, undisturbed) for direction in DIRECTIONS)
                print(f"{case.paths:12} {load:8} {piece:8} {' / '.join(rates)}", flush=True)
        owner.call("set_load", "idle")


def start_processes(stack: contextlib.ExitStack, allocator: str) -> list[Worker]:
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    return [stack.enter_context(Worker(Process, environment=environment)) for _ in range(2)]


def main() -> None:
    print("paths        beside      piece GB/s, read / write")
    for allocator in dict.fromkeys(case.allocator for case in CASES):
        with contextlib.ExitStack() as stack:
            owner, initiator = start_processes(stack, allocator)
            for case in (each for each in CASES if each.allocator == allocator):
                report(case, owner, initiator)


if __name__ == "__main__":
    main()
