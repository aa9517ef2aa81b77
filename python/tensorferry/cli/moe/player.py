"""A rank that plays seeded rounds, and checks every bit that it gets. Any rank can work out another's tokens."""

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
from tensorferry.cli.failure import CommandFailed
from tensorferry.cli.moe import checks, reference
from tensorferry.cli.moe.devices import Cpu
from tensorferry.cli.moe.reference import Batch

STYLES = ("whole", "halves", "graph")
MOMENTS = ("before dispatch", "in dispatch", "before combine", "in combine")


@dataclass(frozen=True)
class Game:
    """What all ranks agree on."""

    shape: moe.Shape
    format: str = "bf16"
    batch_sizes: tuple[int, ...] = ()  # Each rank picks one for each round; by default max_tokens.
    ragged: bool = False  # Adds ids of -1, and experts that a token names twice.

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.batch_sizes or (self.shape.max_tokens,)

    def batch(self, turn: Round, rank: int) -> Batch:
        random = np.random.default_rng([turn.seed, rank])
        batch = reference.random_batch(self.shape, random, int(random.choice(self.sizes)), turn.hosts)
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
class Mishap:
    """One rank's delay in one round, or its death."""

    seed: int
    moment: str
    delay: float | None = None


class _Station:
    """The arrays and graphs for one batch size."""

    _captured: moe.Handle

    def __init__(self, game: Game, exchange: moe.Exchange, device: Cpu, tokens: int) -> None:
        self._exchange, self._format = exchange, game.format
        x, ids, weights = reference.random_batch(game.shape, np.random.default_rng(0), tokens)
        id_type = (np.int64, np.int32)[exchange.rank % 2]
        self.inputs = device.upload(x), device.upload(ids.astype(id_type)), device.upload(weights)
        self.arrivals = exchange.dispatch(*self.inputs, format=game.format)
        self.y = device.upload(np.zeros(self.arrivals.rows.shape, np.uint16))
        self.sums = exchange.combine(self.y, self.arrivals.handle)
        self.dispatch_graph = device.capture(lambda: setattr(self, "_captured", self.dispatch()))
        self.combine_graph = device.capture(lambda: self.combine(self._captured))

    def dispatch(self) -> moe.Handle:
        return self._exchange.dispatch(*self.inputs, format=self._format, out=self.arrivals).handle

    def send_dispatch(self, rows_stay: bool) -> moe.Pending[moe.Arrivals]:
        return self._exchange.send_dispatch(*self.inputs, format=self._format, out=self.arrivals, rows_stay=rows_stay)

    def combine(self, handle: moe.Handle) -> None:
        self._exchange.combine(self.y, handle, out=self.sums)


class Player:
    """It warms up and captures its graphs alone, and keeps them through every change of the group."""

    def __init__(self, game: Game, rank: int, device: type[Cpu], options: dict[str, Any]) -> None:
        self._game, self._device = game, device()
        self.exchange = moe.Exchange(rank, game.shape, device=device.name, stream=self._device.stream, **options)
        self._stations = {size: _Station(game, self.exchange, self._device, size) for size in game.sizes}
        self._device.synchronize()

    def ask(self, method: str, arguments: Sequence[object], keywords: dict[str, object]) -> Any:
        """Calls the exchange, and waits for the effect."""
        result = getattr(self.exchange, method)(*arguments, **keywords)
        self._device.synchronize()
        return result

    def play(self, rounds: Sequence[Round], mishaps: Sequence[Mishap] = ()) -> list[int]:
        """Gives the ranks that are active afterwards."""
        for turn in rounds:
            try:
                self._play(turn, {mishap.moment: mishap for mishap in mishaps if mishap.seed == turn.seed})
            except CommandFailed as error:
                raise CommandFailed(f"at rank {self.exchange.rank} in round {turn.seed}, {error}") from None
        return self._active_ranks()

    def time_steps(self, turn: Round, steps: int) -> float:
        """The median seconds of an unchecked dispatch and combine."""
        station = self._load(self._game.batch(turn, self.exchange.rank))
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            station.dispatch_graph()
            station.combine_graph()
            self._device.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _active_ranks(self) -> list[int]:
        self._device.synchronize()
        return [rank for rank, report in enumerate(self.exchange.ranks()) if report.state is moe.RankState.ACTIVE]

    def _load(self, batch: Batch) -> _Station:
        station = self._stations[len(batch.x)]
        for array, values in zip(station.inputs, batch, strict=True):
            self._device.write(array, values.astype(f"i{array.itemsize}") if values is batch.ids else values)
        return station

    def _suffer(self, mishap: Mishap | None) -> None:
        if mishap is not None:
            self._device.synchronize()
            self.die() if mishap.delay is None else time.sleep(mishap.delay)

    def _play(self, turn: Round, mishaps: dict[str, Mishap]) -> None:
        game, rank = self._game, self.exchange.rank
        style = turn.style or STYLES[np.random.default_rng([rank, turn.seed, 1]).integers(len(STYLES))]
        if "in dispatch" in mishaps or "in combine" in mishaps:
            style = "halves"
        rows_stay = (turn.seed + rank) % 2 == 0
        batch = game.batch(turn, rank)
        station = self._load(batch)

        self._suffer(mishaps.get("before dispatch"))
        if style == "graph":
            station.dispatch_graph()
        elif style == "whole":
            handle = station.dispatch()
        else:
            sent = station.send_dispatch(rows_stay)
            self._suffer(mishaps.get("in dispatch"))
            handle = sent.receive().handle
        sources = {source: game.batch(turn, source) for source in self._active_ranks()}
        delivery = reference.Delivery(game.shape, rank, sources)
        checks.check_arrivals(self._device, station.arrivals, delivery, game.format)
        if not turn.combines:
            return

        self._device.write(station.y, checks.answers_in_place(delivery, station.y.shape))
        self._suffer(mishaps.get("before combine"))
        if style == "graph":
            station.combine_graph()
        elif style == "whole":
            station.combine(handle)
        else:
            returned = self.exchange.send_combine(station.y, handle, out=station.sums, rows_stay=rows_stay)
            self._suffer(mishaps.get("in combine"))
            returned.receive()
        sums = reference.combined(game.shape, batch, self._active_ranks())
        checks.compare("sums", self._device.read(station.sums), sums)
