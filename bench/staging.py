"""The rate of VRAM that cannot be copied in one step, on an idle GPU and beside a model. Needs PyTorch, a GPU and UCX.

A transfer moves 1 GiB in shuffled pieces. The model's products run in the owner's process. Two processes take turns on
one GPU, which two hosts do not; in one process the two ends share a stream and the staging buffer instead.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tensorferry
from tensorferry.testing.bench.model_load import ModelLoad
from tensorferry.testing.worker import Worker

LENGTH = 1 << 30
SECONDS = 0.5


class Case(NamedTuple):
    paths: str
    allocator: str  # PyTorch's name for it.
    processes: int
    pieces: Sequence[int]


CASES = (
    Case("ucx", "native", 2, (512, 4096, 32768, 2 << 20)),
    Case("tcp", "native", 2, (512, 32768)),
    Case("shm", "native", 2, (32768,)),
    Case("ucx", "native", 1, (512, 4096, 32768, 2 << 20)),
    Case("tcp", "native", 1, (32768,)),
    Case("cuda_ipc,shm", "cudaMallocAsync", 2, (512, 4096, 32768)),
)


class Process:
    """Holds the owner, the initiator or both."""

    def __init__(self) -> None:
        import torch

        self._torch = torch
        generator = torch.Generator("cuda").manual_seed(1)
        self._pattern = torch.randint(1, 256, (LENGTH,), dtype=torch.uint8, device="cuda", generator=generator)
        self._pools = {role: torch.empty_like(self._pattern) for role in ("owner", "initiator")}
        self._agents: dict[str, tensorferry.Agent] = {}
        self._load: ModelLoad | None = None

    def start(self, role: str, paths: str) -> bytes:
        self._agents[role] = tensorferry.Agent(role, paths=paths, bind="127.0.0.1", log="error")
        self._region = self._agents[role].register(self._pools[role])
        return self._agents[role].metadata()

    def connect(self, metadata: bytes) -> None:
        self._peer = self._agents["initiator"].add_peer(metadata)

    def close(self) -> None:
        while self._agents:
            self._agents.popitem()[1].close()

    def set_load(self, name: str) -> None:
        if self._load:
            self._load.stop()
        self._load = None if name == "idle" else ModelLoad(name)

    def take_pace(self) -> float | None:
        return self._load.take_pace() if self._load else None

    def fill(self, role: str, is_source: bool) -> None:
        self._pools[role].copy_(self._pattern) if is_source else self._pools[role].zero_()
        self._torch.cuda.current_stream().synchronize()

    def _orders(self, piece: int) -> list[Any]:
        """The destinations, and the sources."""
        return [np.random.default_rng(seed).permutation(LENGTH // piece) for seed in (1, 2)]

    def is_right(self, role: str, piece: int) -> bool:
        destinations, sources = (self._torch.from_numpy(order).cuda() for order in self._orders(piece))
        return bool(self._pools[role].view(-1, piece)[destinations].equal(self._pattern.view(-1, piece)[sources]))

    def prepare(self, direction: str, piece: int) -> None:
        agent, orders = self._agents["initiator"], self._orders(piece)
        lists = agent.prepare(self._region.blocks(piece)), self._peer.prepare(self._peer.regions[0].blocks(piece))
        self._transfer = agent.make_transfer(direction, *lists, *(orders if direction == "read" else orders[::-1]))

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


def measure(owner: Worker, initiator: Worker, direction: str, piece: int, undisturbed: float | None) -> str:
    """GB/s, and how many ms longer the model took for each GB."""
    ends = [(initiator, "initiator"), (owner, "owner")]
    (destination, its_role), (source, role) = ends if direction == "read" else ends[::-1]
    source.call("fill", role, True)
    initiator.call("prepare", direction, piece)
    initiator.call("run", SECONDS / 5)
    destination.call("fill", its_role, False)
    owner.call("take_pace")
    times = initiator.call("run", SECONDS)
    pace = owner.call("take_pace")
    if not destination.call("is_right", its_role, piece):
        raise SystemExit(f"a {direction} in pieces of {piece} bytes left wrong bytes")
    figures = f"{LENGTH / statistics.median(times) / 1e9:6.1f}"
    if not (pace and undisturbed):
        return figures
    return f"{figures} ({(1 - pace / undisturbed) * statistics.mean(times) * 1e3 / (LENGTH / 1e9):.2f} ms/GB)"


def report(case: Case, owner: Worker, initiator: Worker, loads: Sequence[str] = ("idle", "prefill")) -> None:
    with connected(case.paths, owner, initiator):
        for load in loads:
            owner.call("set_load", load)
            time.sleep(0 if load == "idle" else SECONDS)  # A GPU's clock falls as it gets hot.
            owner.call("take_pace")
            time.sleep(0 if load == "idle" else SECONDS)
            undisturbed = owner.call("take_pace")
            for piece in case.pieces:
                rates = (measure(owner, initiator, direction, piece, undisturbed) for direction in ("read", "write"))
                print(f"{case.paths:12} {case.processes:9} {load:8} {piece:8} {' / '.join(rates)}", flush=True)
        owner.call("set_load", "idle")


def start_processes(stack: contextlib.ExitStack, allocator: str) -> list[Worker]:
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"}
    return [stack.enter_context(Worker(Process, environment=environment)) for _ in range(2)]


def main() -> None:
    print("paths        processes beside      piece GB/s, read / write")
    for allocator in dict.fromkeys(case.allocator for case in CASES):
        with contextlib.ExitStack() as stack:
            workers = start_processes(stack, allocator)
            for case in (each for each in CASES if each.allocator == allocator):
                report(case, workers[0], workers[case.processes - 1])


if __name__ == "__main__":
    main()
