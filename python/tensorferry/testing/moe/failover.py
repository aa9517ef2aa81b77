"""Kills ranks whose experts have replicas, replaces one from the survivors, and checks every sum."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorferry import Error, moe, weights
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import reference
from tensorferry.testing.moe.devices import Cpu
from tensorferry.testing.worker import Worker

EXPERTS = 12
SHAPE = moe.Shape(ranks=3, experts_per_rank=8, hidden=2048, top_k=4, max_tokens=32)
# Each expert is on two ranks, and each two ranks share four.
_TABLE = np.arange(SHAPE.ranks * SHAPE.experts_per_rank) % EXPERTS
_CHECKED_STEPS = 3
_ONLY_THIS_HOST: dict[str, Any] = {"bind": "127.0.0.1", "log": "error"}


class _Rank:
    """An expert's weights are the bits that reference.answer() flips. They stay on the host."""

    def __init__(self, rank: int, device: type[Cpu], store: str, survivors: list[bytes]) -> None:
        self._device = device()
        mine = _TABLE.reshape(SHAPE.ranks, -1)[rank]
        self._weights = np.zeros((len(mine), SHAPE.hidden), np.uint16)
        named = {f"expert {expert}": row for expert, row in zip(mine, self._weights, strict=True)}
        self._pulled = None
        if survivors:
            with weights.Receiver(named, survivors, relay=False, **_ONLY_THIS_HOST) as receiver:
                self._pulled = receiver.pull(1)
        else:
            self._weights[...] = reference.answer(self._weights, mine)
        self._publisher = weights.Publisher(named, **_ONLY_THIS_HOST)
        self._publisher.publish(1)

        place: dict[str, Any] = {"device": self._device.name, "stream": self._device.stream}
        self._exchange = moe.Exchange(rank, SHAPE, store=store, **place, **_ONLY_THIS_HOST)
        self._exchange.set_placement(_TABLE, experts=EXPERTS)

    def metadata(self) -> bytes:
        return self._publisher.metadata()

    def pulled(self) -> weights.PullStats | None:
        return self._pulled

    def connect(self, ranks: list[int]) -> None:
        self._exchange.connect(ranks)

    def step(self, seed: int, dies: bool) -> bool:
        """False if check() raised. Otherwise the sums must be exact."""
        device, exchange = self._device, self._exchange
        random = np.random.default_rng([seed, exchange.rank])
        batch = reference.random_batch(SHAPE, random, SHAPE.max_tokens)
        batch.ids[...] %= EXPERTS
        x, ids, router_weights = map(device.upload, batch)
        slots = exchange.find_slots(ids)
        arrivals = exchange.dispatch(x, slots, router_weights)
        rows = device.read(arrivals.rows)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        y = device.upload(rows ^ self._weights[:, None])
        sums = device.read(exchange.combine(y, arrivals.handle))
        try:
            exchange.check()
        except Error:
            exchange.disconnect([rank for rank, report in enumerate(exchange.ranks()) if report.state.name == "GONE"])
            return False
        if not np.array_equal(sums, reference.combined(SHAPE, batch, range(SHAPE.ranks))):
            raise RunFailed(f"rank {exchange.rank} got wrong sums, and check() did not raise")
        return True

    def load(self) -> reference.Array:
        load = self._device.upload(np.zeros(EXPERTS, np.int64))
        self._exchange.read_load(load)
        return self._device.read(load)


class _Group:
    def __init__(self, device: type[Cpu], cleanup: contextlib.ExitStack) -> None:
        self._device, self._cleanup = device, cleanup
        self._store = cleanup.enter_context(moe.StoreServer())
        self._seeds = itertools.count()
        self.members: dict[int, Worker] = {}

    def admit(self, newcomers: list[int]) -> None:
        survivors = [member.call("metadata") for member in self.members.values()]
        for rank in newcomers:
            worker = Worker(_Rank, rank, self._device, self._store.address, survivors)
            self.members[rank] = self._cleanup.enter_context(worker)
        for rank in newcomers:
            self.members[rank].result()  # Its failure would otherwise keep the others waiting.
        for rank, member in self.members.items():
            member.begin("connect", list(self.members) if rank in newcomers else newcomers)
        for member in self.members.values():
            member.result()

    def _step(self, seed: int) -> list[bool]:
        for member in self.members.values():
            member.begin("step", seed, False)
        return [member.result() for member in self.members.values()]

    def run_exact_steps(self, *repeated: int) -> None:
        for seed in (*repeated, *itertools.islice(self._seeds, _CHECKED_STEPS)):
            if not all(self._step(seed)):
                raise RunFailed("check() raised for a step in which no rank died")

    def kill(self, rank: int) -> None:
        seed = next(self._seeds)
        self.members.pop(rank).begin("step", seed, True)
        if any(self._step(seed)):
            raise RunFailed(f"a survivor did not report the step in which rank {rank} died")
        self.run_exact_steps(seed)


def run_failover(device: type[Cpu]) -> Iterator[tuple[str, str]]:
    """Gives a label and a sentence for each event."""
    repeated = f"check() reported that step; its repeat and the next {_CHECKED_STEPS} were exact"
    with contextlib.ExitStack() as cleanup:
        group = _Group(device, cleanup)
        group.admit([0, 1, 2])
        group.run_exact_steps()
        load = np.sum([member.call("load") for member in group.members.values()], 0)
        yield "Load", f"{_CHECKED_STEPS} exact steps chose each expert {load.min()} to {load.max()} times"
        group.kill(2)
        yield "Kill", f"rank 2 got SIGKILL; {repeated}"
        group.admit([2])
        group.run_exact_steps()
        pulled = group.members[2].call("pulled")
        size = f"{SHAPE.experts_per_rank} experts ({pulled.bytes // 1024} KiB over {', '.join(pulled.paths)})"
        yield "Replace", f"a new rank 2 pulled its {size} from ranks 0 and 1, and joined"
        group.kill(1)
        yield "Kill", f"rank 1 got SIGKILL; {repeated}"
        yield "Check", "those steps needed the pulled weights: four experts had no other replica left"
