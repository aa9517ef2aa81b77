"""The agent that lives through a soak."""

from __future__ import annotations

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tensorferry
from tensorferry.cli.failure import CommandFailed
from tensorferry.cli.pool import MIB
from tensorferry.cli.soak import load
from tensorferry.cli.soak.victim import Victim
from tensorferry.cli.worker import Worker

_SALT = 0
_READS_AT_ONCE = 3
_BEFORE_A_KILL = (), (signal.SIGSTOP,), (), (signal.SIGSTOP, signal.SIGCONT), ()
# Staging blocks and allocators fill up as the load happens to peak.
_SLACK_MIB, _SLACK_DESCRIPTORS = 96, 8


@dataclass
class Usage:
    resident_mib: float = field(
        default_factory=lambda: int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB
    )
    descriptors: int = field(default_factory=lambda: len(os.listdir("/proc/self/fd")))
    threads: int = field(default_factory=lambda: len(os.listdir("/proc/self/task")))


def _settled_usage() -> Usage:
    """The last peer's links may still be closing."""
    time.sleep(0.3)
    return Usage()


@dataclass
class Figures:
    kills: int
    freezes: int
    checked_transfers: int
    median_report_ms: float
    slowest_report_ms: float
    early: Usage
    late: Usage

    def __str__(self) -> str:
        early, late = self.early, self.late
        return (
            f"{self.kills} kills and {self.freezes} freezes; "
            f"{self.checked_transfers} transfers checked, no wrong byte\n"
            f"a kill was reported after {self.median_report_ms:.1f} ms in the median, "
            f"{self.slowest_report_ms:.1f} at most\n"
            f"from a quarter of the run to its end: {early.resident_mib:.0f} to {late.resident_mib:.0f} MiB resident, "
            f"{early.descriptors} to {late.descriptors} descriptors, {early.threads} to {late.threads} threads"
        )

    def leak(self) -> str | None:
        if self.late.resident_mib > self.early.resident_mib + _SLACK_MIB:
            return "the resident memory has grown"
        if self.late.descriptors > self.early.descriptors + _SLACK_DESCRIPTORS:
            return "the open descriptors have grown"
        return "the threads have grown" if self.late.threads > self.early.threads else None


class _Seat:
    """The place of one peer, which a new start takes after each kill."""

    def __init__(self, name: str, agent: tensorferry.Agent, holder: load.Holder, source: tensorferry.Region) -> None:
        self.name, self._agent, self._source = name, agent, source
        self._copies = [holder.add() for _ in range(_READS_AT_ONCE + 1)]
        self._lent = holder.add()
        self.checked = 0

    def take(self, worker: Worker, salt: int, threads: ThreadPoolExecutor) -> None:
        self.worker = worker
        peer = self._agent.add_peer(worker.call("metadata"))
        self._lease = self._agent.lend(np.arange(load.POOL_BYTES // 512), 1e6)
        worker.call("start", self._agent.metadata([self._source, self._lent[1]]), self._lease.token(), _SALT)
        checked = self.checked
        self._running: Future[float] = threads.submit(self._keep_busy, peer, salt)
        end = time.monotonic() + load.PATIENCE
        while self.checked == checked or not self._lent[0].contents().any():
            self.require_running()
            if time.monotonic() > end:
                raise CommandFailed(f"transfers with {self.name} did not start")
            time.sleep(0.005)

    def require_running(self) -> None:
        if self._running.done():
            self._running.result()
            raise CommandFailed(f"{self.name} was lost although nobody had killed it")

    def kill(self) -> float:
        """Gives the seconds until a transfer reported it."""
        self.require_running()
        killed_at = time.monotonic()
        self.worker.process.kill()
        self._lease.revoke(load.PATIENCE)
        self._lent[0].clear()
        reported_at = self._running.result()
        self.worker.kill()
        if self.worker.process.exitcode != -signal.SIGKILL:
            raise CommandFailed(f"{self.name} had ended by itself, with status {self.worker.process.exitcode}")
        if self._lent[0].contents().any():
            raise CommandFailed(f"a write by {self.name} landed after its lease was revoked")
        return reported_at - killed_at

    def _keep_busy(self, peer: tensorferry.Peer, salt: int) -> float:
        random, (source, sink, _) = np.random.default_rng(salt), peer.regions
        theirs, ours = load.pattern(salt), load.pattern(_SALT)
        while True:
            shuffles = [load.Shuffle(random) for _ in self._copies]
            for pool, _region in self._copies:
                pool.clear()
            write = shuffles[-1].post(self._agent, True, self._source, peer, sink)
            reads = [
                shuffle.post(self._agent, False, copy[1], peer, source)
                for shuffle, copy in zip(shuffles[:-1], self._copies, strict=False)
            ]
            written = load.succeeds(write)
            if written:
                reads.append(shuffles[-1].post(self._agent, False, self._copies[-1][1], peer, sink))
            results = [load.succeeds(read) for read in reads]
            ended_at = time.monotonic()
            for number in np.flatnonzero(results):
                found = self._copies[number][0].contents()
                if number < _READS_AT_ONCE:
                    shuffles[number].check(found, theirs)
                elif not np.array_equal(found, ours):
                    raise CommandFailed(f"a write to {self.name} succeeded, but other bytes were read back")
                self.checked += 1
            if not (written and all(results)):
                return ended_at


class Survivor(contextlib.ExitStack):
    def __init__(self, path: str, kind: str, peers: int, seed: int) -> None:
        super().__init__()
        self._path, self._kind, self._random = path, kind, np.random.default_rng(seed)
        agent = tensorferry.Agent("survivor", paths=path, bind="127.0.0.1", log="error")
        holder = load.Holder(agent, kind)
        self._source = holder.add(_SALT)
        self._seats = [_Seat(f"peer-{number}", agent, holder, self._source[1]) for number in range(peers)]
        self._workers: set[Worker] = set()
        self.enter_context(agent)
        self._threads = self.enter_context(ThreadPoolExecutor(peers))
        self.callback(self._kill_all)

    def _kill_all(self) -> None:
        for worker in self._workers:
            worker.kill()

    def _start_victim(self, seat: _Seat) -> tuple[Worker, int]:
        salt = int(self._random.integers(1, 1 << 20))
        worker = Worker(Victim, seat.name, self._path, self._kind, salt, environment={"OPENBLAS_NUM_THREADS": "1"})
        self._workers.add(worker)
        return worker, salt

    def endure(self, kills: int, after_each: Callable[[], None]) -> Figures:
        for seat, victim in [(seat, self._start_victim(seat)) for seat in self._seats]:
            seat.take(*victim, self._threads)
        reports, freezes, early = [], 0, Usage()
        for number in range(kills):
            seat = self._seats[self._random.integers(len(self._seats))]
            successor = self._start_victim(seat)
            pid = seat.worker.process.pid
            assert pid is not None
            for action in _BEFORE_A_KILL[number % len(_BEFORE_A_KILL)]:
                time.sleep(self._random.uniform(0, 0.05))
                os.kill(pid, action)
                freezes += action == signal.SIGSTOP
            time.sleep(self._random.uniform(0, 0.05))
            reports.append(seat.kill() * 1e3)
            self._workers.remove(seat.worker)
            seat.take(*successor, self._threads)
            early = _settled_usage() if number == kills // 4 else early
            after_each()
        for seat in self._seats:
            seat.require_running()
        checked = sum(seat.checked for seat in self._seats)
        return Figures(kills, freezes, checked, statistics.median(reports), max(reports), early, _settled_usage())
