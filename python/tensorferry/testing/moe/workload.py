"""A rank that runs seeded rounds, and checks every bit that it gets. Any rank can work out another's tokens."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorferry import moe
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import checks, reference
from tensorferry.testing.moe.devices import Cpu
from tensorferry.testing.moe.reference import Batch

STYLES = ("whole", "split", "graph")
MOMENTS = ("before dispatch", "in dispatch", "before combine", "in combine")


@dataclass(frozen=True)
class Workload:
    """What all ranks agree on."""

    shape: moe.Shape
    format: str = "bf16"
    batch_sizes: tuple[int, ...] = ()  # Each rank picks one for each round; by default max_tokens.
    ragged: bool = False  # Adds ids of -1, and experts that a token names twice.
    summing: reference.Summing = reference.Summing()  # noqa: RUF009 (it is immutable)
    repeats: bool = False  # A repeated dispatch comes before each combine.
    exposes: bool = False  # Tokens and results go through the send buffers.
    views: bool = False  # With `exposes` and BF16: odd ranks take views, and write their results over them.
    signalled: bool = False  # The combines of odd ranks take signals, which have all come.

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.batch_sizes or (self.shape.max_tokens,)

    def batch(self, round_: Round, rank: int) -> Batch:
        random = np.random.default_rng([round_.seed, rank])
        batch = reference.random_batch(self.shape, random, int(random.choice(self.sizes)), round_.hosts)
        if self.ragged:
            lots = random.random(batch.ids.shape)
            batch.ids[...] = np.where(lots < 0.15, -1, np.where(lots > 0.9, batch.ids[:, :1], batch.ids))
        return batch


@dataclass(frozen=True)
class Round:
    seed: int
    hosts: tuple[int, ...] | None = None  # The ranks whose experts are picked; by default all.
    combines: bool = True
    style: str | None = None  # By default each rank picks its own.


@dataclass(frozen=True)
class Fault:
    """One rank's delay in one round, or its death."""

    seed: int
    moment: str
    delay: float | None = None


class _BatchBuffers:
    """The arrays and graphs for one batch size."""

    _captured: moe.Arrivals

    def __init__(self, workload: Workload, exchange: moe.Exchange, device: Cpu, tokens: int) -> None:
        self._exchange, self._device, self._lends = exchange, device, workload.exposes
        self._takes_view = workload.views and exchange.rank % 2 == 1
        x, ids, weights = reference.random_batch(workload.shape, np.random.default_rng(0), tokens)
        id_type = (np.int64, np.int32)[exchange.rank % 2]
        self.inputs = device.upload(x), device.upload(ids.astype(id_type)), device.upload(weights)
        self._to_dispatch: dict[str, Any] = {"format": workload.format}
        if workload.format == "nvfp4":
            self._to_dispatch["global_scale"] = device.upload(np.full(1, reference.GLOBAL_SCALE, np.float32))
        summing = workload.summing
        self._to_combine: dict[str, Any] = {"format": "fp8" if summing.as_fp8 else None, "weighted": summing.weighted}
        if workload.signalled and exchange.rank % 2:
            words = device.upload(np.ones(workload.shape.experts_per_rank, np.int32))
            self._to_combine["signals"] = moe.Signals(words, 1)

        self.arrivals = exchange.dispatch(*self.inputs, **self._to_dispatch)
        self._first = self.arrivals  # Queued kernels still read its routing when the capture replaces `arrivals`.
        self.y = device.upload(summing.results(np.zeros((*self.arrivals.source_tokens.shape, x.shape[1]), np.uint16)))
        self.sums = exchange.combine(self.y, self.arrivals.handle, **self._to_combine)
        if workload.repeats:
            self.repeated = exchange.dispatch(self.inputs[0], self.arrivals.handle)
        self.dispatch_graph = device.capture(lambda: setattr(self, "_captured", self.dispatch()))
        if workload.repeats:
            self.repeat_graph = device.capture(lambda: self.repeat(self._captured.handle))
        self.combine_graph = device.capture(lambda: self.combine(self._captured.handle))

    def _to_send(self, rows: Any) -> Any:
        if not self._lends:
            return rows
        exposed = self._exchange.send_buffer(rows.shape, rows.dtype)
        self._device.copy(exposed, rows)
        return exposed

    def _tokens(self) -> tuple[Any, ...]:
        return self._to_send(self.inputs[0]), *self.inputs[1:]

    def _results(self) -> Any:
        if not self._takes_view:
            return self._to_send(self.y)
        self._device.copy(self.arrivals.rows, self.y)
        return self.arrivals.rows

    def dispatch(self) -> moe.Arrivals:
        options = {"out": self.arrivals, "view": self._takes_view, **self._to_dispatch}
        self.arrivals = self._exchange.dispatch(*self._tokens(), **options)
        return self.arrivals

    def replay_dispatch(self) -> None:
        self.dispatch_graph()
        self.arrivals = self._captured

    def send_dispatch(self, rows_stay: bool) -> moe.Pending[moe.Arrivals]:
        options = {"out": self.arrivals, "view": self._takes_view, **self._to_dispatch}
        pending = self._exchange.send_dispatch(*self._tokens(), rows_stay=rows_stay, **options)
        self.arrivals = pending.output
        return pending

    def combine(self, handle: moe.Handle) -> None:
        self._exchange.combine(self._results(), handle, out=self.sums, **self._to_combine)

    def send_combine(self, handle: moe.Handle, rows_stay: bool) -> moe.Pending[Any]:
        return self._exchange.send_combine(
            self._results(), handle, out=self.sums, rows_stay=rows_stay, **self._to_combine
        )

    def repeat(self, handle: moe.Handle) -> None:
        self._exchange.dispatch(self.inputs[0], handle, out=self.repeated)


class CheckedRank:
    """It warms up and captures its graphs alone, and keeps them through every change of the group."""

    def __init__(self, workload: Workload, rank: int, device: type[Cpu], options: dict[str, Any]) -> None:
        self._workload, self._device = workload, device()
        options = {"moe_send_buffer_mib": 1} | options if workload.exposes else options
        self.exchange = moe.Exchange(rank, workload.shape, device=device.name, stream=self._device.stream, **options)
        self._buffers = {size: _BatchBuffers(workload, self.exchange, self._device, size) for size in workload.sizes}
        self._device.synchronize()

    def ask(self, method: str, arguments: Sequence[object], keywords: dict[str, object]) -> Any:
        """Calls the exchange, and waits for the effect."""
        result = getattr(self.exchange, method)(*arguments, **keywords)
        self._device.synchronize()
        return result

    def run_rounds(self, rounds: Sequence[Round], faults: Sequence[Fault] = ()) -> list[int]:
        """Gives the ranks that are active afterwards."""
        for round_ in rounds:
            try:
                self._run_round(round_, {fault.moment: fault for fault in faults if fault.seed == round_.seed})
            except RunFailed as error:
                raise RunFailed(f"at rank {self.exchange.rank} in round {round_.seed}, {error}") from None
        return self._active_ranks()

    def time_steps(self, round_: Round, steps: int) -> float:
        """The median seconds of an unchecked dispatch and combine."""
        buffers = self._load(self._workload.batch(round_, self.exchange.rank))
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            buffers.dispatch_graph()
            buffers.combine_graph()
            self._device.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _active_ranks(self) -> list[int]:
        self._device.synchronize()
        return [rank for rank, report in enumerate(self.exchange.ranks()) if report.state is moe.RankState.ACTIVE]

    def _load(self, batch: Batch) -> _BatchBuffers:
        buffers = self._buffers[len(batch.x)]
        for array, values in zip(buffers.inputs, batch, strict=True):
            self._device.write(array, values.astype(f"i{array.itemsize}") if values is batch.ids else values)
        return buffers

    def _inject(self, fault: Fault | None) -> None:
        if fault is not None:
            self._device.synchronize()
            self.die() if fault.delay is None else time.sleep(fault.delay)

    def _run_round(self, round_: Round, faults: dict[str, Fault]) -> None:
        workload, rank = self._workload, self.exchange.rank
        style = round_.style or STYLES[np.random.default_rng([rank, round_.seed, 1]).integers(len(STYLES))]
        if "in dispatch" in faults or "in combine" in faults:
            style = "split"
        if style == "split" and workload.shape.tokens_per_round:  # Such a call has no halves.
            style, faults = "whole", {moment.replace("in ", "before "): fault for moment, fault in faults.items()}
        rows_stay = (round_.seed + rank) % 2 == 0
        batch = workload.batch(round_, rank)
        buffers = self._load(batch)

        self._inject(faults.get("before dispatch"))
        if style == "graph":
            buffers.replay_dispatch()
        elif style == "whole":
            handle = buffers.dispatch().handle
        else:
            sent = buffers.send_dispatch(rows_stay)
            self._inject(faults.get("in dispatch"))
            handle = sent.receive().handle
        sources = {source: workload.batch(round_, source) for source in self._active_ranks()}
        delivery = reference.Delivery(workload.shape, rank, sources)
        checks.check_arrivals(self._device, buffers.arrivals, delivery, workload.format)
        if not round_.combines:
            return

        results = workload.summing.results(delivery.answers)
        self._device.write(buffers.y, checks.in_place(delivery, results, buffers.y.shape[:-1]))
        self._inject(faults.get("before combine"))
        if workload.repeats:
            buffers.repeat_graph() if style == "graph" else buffers.repeat(handle)
            checks.check_repeat(self._device, buffers.repeated, delivery, self._active_ranks())
        if style == "graph":
            buffers.combine_graph()
        elif style == "whole":
            buffers.combine(handle)
        else:
            returned = buffers.send_combine(handle, rows_stay)
            self._inject(faults.get("in combine"))
            returned.receive()
        sums = reference.combined(workload.shape, batch, self._active_ranks(), workload.summing)
        checks.compare("sums", self._device.read(buffers.sums), sums)
