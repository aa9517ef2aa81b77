"""Times dispatch and combine on the CPU with a process a rank, beside an exchange built on PyTorch's gloo."""

from __future__ import annotations

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np

from tensorferry import moe
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import reference
from tensorferry.testing.moe.scenario import Model, Scenario, Timing, link_bytes
from tensorferry.testing.worker import Worker

_STEPS = 40
SCENARIOS = tuple(
    Scenario(f"2 ranks, {count}, {label}", 2, tokens, layout, format, calls)
    for tokens, count in ((1, "1 token"), (128, "128 tokens"))
    for label, layout, format, calls in (
        ("expert-major, FP8", "expert_major", "fp8", "whole"),
        ("packed, BF16", "packed", "bf16", "whole"),
        ("packed, BF16, by gloo", "packed", "bf16", "gloo"),
    )
)
SCENARIOS += (SCENARIOS[0].with_table(),)


def _check(sums: reference.Array, batch: reference.Batch) -> None:
    if not np.allclose(sums, reference.from_bf16(batch.x) * batch.weights.sum(1)[:, None], rtol=0.02):
        raise RunFailed("the sums are wrong")


def _our_step(model: Model, scenario: Scenario, rank: int, store: str) -> Callable[[], object]:
    exchange = moe.Exchange(rank, scenario.shape(model), store=store, device="cpu", link="mapped")
    exchange.connect()
    batch = scenario.batch(model, rank)
    plain = exchange.dispatch(*batch)
    sums = exchange.combine(plain.rows, plain.handle)
    _check(reference.from_bf16(sums), batch)
    arrivals = plain if scenario.format == "bf16" else exchange.dispatch(*batch, format=scenario.format)
    find_slots = scenario.slot_finder(model, exchange, batch.ids)

    def step() -> None:
        handle = exchange.dispatch(batch.x, find_slots(), batch.weights, format=scenario.format, out=arrivals).handle
        exchange.combine(plain.rows, handle, out=sums)
        exchange.check()

    return step


def _gloo_step(model: Model, scenario: Scenario, rank: int, folder: str) -> Callable[[], object]:
    from tensorferry.testing.moe.gloo import GlooExchange

    batch = scenario.batch(model, rank)
    exchange = GlooExchange(rank, scenario.shape(model), folder, batch)
    _check(exchange.step().float().numpy(), batch)
    return exchange.step


class _Timer:
    def __init__(self, model: Model, scenario: Scenario, rank: int, rendezvous: str) -> None:
        self._step = (_gloo_step if scenario.calls == "gloo" else _our_step)(model, scenario, rank, rendezvous)

    def median_seconds(self) -> float:
        times = []
        for _ in range(_STEPS):
            start = time.perf_counter()
            self._step()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def measure(model: Model, scenario: Scenario) -> Timing:
    shape = scenario.shape(model)
    threads = str(min(max(len(os.sched_getaffinity(0)) // scenario.ranks, 1), 8))
    environment = {"OMP_NUM_THREADS": threads, "TENSORFERRY_COPY_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"}
    with moe.StoreServer() as store, tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        place = folder if scenario.calls == "gloo" else store.address
        workers = [
            stack.enter_context(Worker(_Timer, model, scenario, rank, place, environment=environment))
            for rank in range(scenario.ranks)
        ]
        for worker in workers:
            worker.begin("median_seconds")
        pair = max(worker.result() for worker in workers)
    if scenario.calls == "gloo":
        return Timing(scenario.name, pair)
    return Timing(scenario.name, pair, None, None, shape.buffer_bytes(), *link_bytes(model, scenario))
