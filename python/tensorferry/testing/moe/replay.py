"""Times CUDA graphs that run at once, each on a stream of its own."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorferry.testing.moe.devices import Cuda

_STEPS = 10
_REPLAYS = 21
_HEAD_START_CYCLES = 100_000_000  # About 50 ms.


def _repeat(step: Callable[[], object]) -> None:
    for _ in range(_STEPS):
        step()


class Replay:
    """For each device's stream, a graph of several steps."""

    def __init__(self, steps: Sequence[tuple[Cuda, Callable[[], object]]]) -> None:
        self._graphs: list[tuple[Any, Callable[[], object]]] = []
        for device, step in steps:
            with torch.cuda.stream(device.stream):
                self._graphs.append((device.stream, device.capture(functools.partial(_repeat, step))))

    def launch(self) -> None:
        for stream, graph in self._graphs:
            with torch.cuda.stream(stream):
                graph()

    def seconds(self) -> float:
        """Of one step. The replays follow each other without a gap, so that no launch by the host is timed."""
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        first, *others = (stream for stream, _ in self._graphs)
        torch.cuda._sleep(1)  # Loading this kernel later would hold up the threads that the graphs wait for.
        self.launch()
        # Short graphs run faster than the host launches them, so the streams are held while it queues them all.
        with torch.cuda.stream(first):
            torch.cuda._sleep(_HEAD_START_CYCLES)
        for stream in others:
            stream.wait_stream(first)
        for mark in marks:
            self.launch()
            mark.record(first)
        torch.cuda.synchronize()
        return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / 1e3 / _STEPS
