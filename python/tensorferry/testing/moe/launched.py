"""Checks and times one group whose ranks torchrun has started, on any number of hosts."""

from __future__ import annotations

import collections
import importlib.util
import json
import os
from dataclasses import dataclass
from typing import Any

from tensorferry import moe
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe.devices import Cpu
from tensorferry.testing.moe.scenario import Model, Scenario
from tensorferry.testing.moe.workload import CheckedRank, Round, Workload

_STEPS = 200
_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class GroupTiming:
    name: str
    pair: float  # The slowest rank's median, in seconds.
    links: dict[str, int]  # How many pairs of ranks have each kind.


def require_launcher() -> None:
    if missing := [name for name in _VARIABLES if name not in os.environ]:
        raise RunFailed(f"--torchrun needs the variables that torchrun sets, but {missing[0]} is missing", 2)
    if importlib.util.find_spec("torch") is None:
        raise RunFailed("--torchrun needs PyTorch", 2)


class LaunchedRank:
    def __init__(self, device: type[Cpu], options: dict[str, Any]) -> None:
        import torch.distributed

        if device is not Cpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        self._store, self.rank, self._ranks = next(torch.distributed.rendezvous("env://"))
        self._device, self._options = device, options | {"store": self._store}

    def measure(self, model: Model, tokens: int) -> GroupTiming:
        name = f"{self._ranks} ranks, {tokens} token{'s' if tokens > 1 else ''}"
        shape = Scenario(name, self._ranks, tokens).shape(model)
        workload = Workload(shape, "bf16" if shape.hidden % 128 else "fp8", (tokens,))
        own = CheckedRank(workload, self.rank, self._device, self._options | {"name": name})
        with own.exchange as exchange:
            exchange.connect()
            own.run_rounds([Round(1, style="graph")])
            seconds = own.time_steps(Round(2), _STEPS)
            own.run_rounds([Round(3, style="graph")])
            exchange.check()
            seen = self._gather(name, [seconds, _links_to_lower_ranks(exchange)])
        links = collections.Counter(link for _, kinds in seen for link in kinds)
        return GroupTiming(name, max(median for median, _ in seen), dict(links))

    def _gather(self, name: str, own: object) -> list[Any]:
        """Only rank 0 waits for all, since without torchrun's agent the store ends with its process."""
        self._store.set(f"{name}/{self.rank}", json.dumps(own))
        sources = range(self._ranks) if self.rank == 0 else ()
        return [json.loads(self._store.get(f"{name}/{rank}")) for rank in sources] or [own]


def _links_to_lower_ranks(exchange: moe.Exchange) -> list[str | None]:
    return [report.link for report in exchange.ranks()[: exchange.rank]]
