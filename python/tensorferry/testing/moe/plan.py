"""Runs an elastic plan in NIXL EP's format: a list of phases, each a list of ranks. A negative rank is killed."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe.group import Group
from tensorferry.testing.moe.workload import Fault

Plan = Sequence[Sequence[int]]

_MOST_BYTES = 1 << 20
_MOST_RANKS = 256
_CHECKED_ROUNDS = 2
_TIMED_STEPS = 15


def read_plan(path: Path) -> Plan:
    def refuse(cause: str) -> RunFailed:
        return RunFailed(f"cannot use the plan {str(path)!r}: {cause}", status=2)

    try:
        with path.open("rb") as file:
            if len(text := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise refuse(f"it has more than {_MOST_BYTES} bytes")
        plan = json.loads(text)
    except OSError as error:
        raise refuse(error.strerror or str(error)) from None
    except (ValueError, RecursionError) as error:
        raise refuse(f"it is not JSON: {error}") from None
    if not isinstance(plan, list) or not plan:
        raise refuse("it must be a list of phases, such as [[0, 1], [0, 1, 2], [0, -1, 2]]")
    for number, phase in enumerate(plan):
        if not isinstance(phase, list) or any(type(rank) is not int for rank in phase):
            raise refuse(f"phase {number} is not a list of integers")
        if any(abs(rank) >= _MOST_RANKS for rank in phase):
            raise refuse(f"phase {number} has a rank above {_MOST_RANKS - 1}")
        if len({abs(rank) for rank in phase}) < len(phase):
            raise refuse(f"phase {number} names a rank twice")
        if not any(rank >= 0 for rank in phase):
            raise refuse(f"phase {number} has no rank that lives")
    return plan


def capacity_of(plan: Plan) -> int:
    return 1 + max(abs(rank) for phase in plan for rank in phase)


@dataclass(frozen=True)
class Phase:
    ranks: list[int]  # That are alive at its end.
    joined: list[int]
    left: list[int]
    killed: list[int]
    connect_seconds: float | None  # Without the start of the new processes.
    masking_seconds: float | None  # Of the checked round in which ranks die.
    step_seconds: float  # The median dispatch and combine, at the slowest rank.


def run_plan(plan: Plan, group: Group) -> Iterator[Phase]:
    for phase in plan:
        listed = sorted(abs(rank) for rank in phase)
        left = sorted(set(group.members) - set(listed))
        joined = sorted(set(listed) - set(group.members))
        killed = sorted(-rank for rank in phase if rank < 0)
        connect_seconds = masking_seconds = None
        group.dismiss(left)
        if joined:
            group.start(joined)
            start = time.perf_counter()
            group.connect(joined)
            connect_seconds = time.perf_counter() - start
        if killed:
            (fatal,) = group.new_rounds(1, hosts=tuple(listed))
            start = time.perf_counter()
            group.run_together([fatal], dict.fromkeys(killed, (Fault(fatal.seed, "in dispatch"),)))
            masking_seconds = time.perf_counter() - start
            group.ask_all("disconnect", killed)
        rounds = group.new_rounds(_CHECKED_ROUNDS, hosts=tuple(sorted(group.members)))
        group.run_together(rounds)
        times = group.call_each("time_steps", dict.fromkeys(group.members, (rounds[0], _TIMED_STEPS)))
        group.run_together([])  # A step that lost a rank would have been quick.
        yield Phase(sorted(group.members), joined, left, killed, connect_seconds, masking_seconds, max(times.values()))


def describe(phase: Phase) -> str:
    def spell(ranks: list[int]) -> str:
        return ", ".join(map(str, ranks))

    events = [f"{spell(phase.left)} left"] if phase.left else []
    if phase.connect_seconds is not None:
        events.append(f"{spell(phase.joined)} joined in {phase.connect_seconds * 1e3:.0f} ms")
    if phase.masking_seconds is not None:
        events.append(f"{spell(phase.killed)} killed in a dispatch and masked within {phase.masking_seconds:.1f} s")
    events.append(f"ranks {spell(phase.ranks)} checked, {phase.step_seconds * 1e6:.0f} µs a step")
    return "; ".join(events)
