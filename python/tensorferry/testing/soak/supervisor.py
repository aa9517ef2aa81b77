"""Injects a soak's faults. It has no agent itself, so it outlives any crash or hang and reports it."""

from __future__ import annotations

import contextlib
import multiprocessing.connection
import os
import random
import signal
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorferry
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.soak.endpoint import SURVIVOR, Setup, name_of
from tensorferry.testing.soak.figures import Figures, Usage
from tensorferry.testing.soak.flow import Stream
from tensorferry.testing.soak.member import Member
from tensorferry.testing.soak.shortages import SHORTAGES
from tensorferry.testing.worker import Worker

_BEFORE_A_KILL = (), (signal.SIGSTOP,), (), (signal.SIGSTOP, signal.SIGCONT), ()
_LONGEST_PAUSE = 0.01
_START_SECONDS = 60


class Supervisor(contextlib.ExitStack):
    def __init__(self, setup: Setup, seed: int, member_type: type[Member] = Member) -> None:
        super().__init__()
        self._setup, self._seed, self._member_type = setup, seed, member_type
        self._random = random.Random(seed)
        self._members: dict[int, Worker] = {}
        self._successors: dict[int, Worker] = {}  # Started ahead, because CUDA takes a while to start.
        self._dying: int | None = None
        self._excused: set[tuple[int, str | None]] = set()
        self._owed: list[Stream] = []  # By members that have exited.
        self._latest: deque[str] = deque(["the start"], 6)
        self._faults: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._report_times: list[float] = []
        self._shortage_begun, self._announcer = map(self.enter_context, multiprocessing.Pipe(duplex=False))
        self.callback(self._kill_all)
        multiprocessing.set_forkserver_preload([Member.__module__, "tensorferry.cli.main"])

    def run(self, bursts: Sequence[Sequence[str]], after_burst: Callable[[int], None]) -> Figures:
        """Raises RunFailed at the first wrong byte, crash or hang."""
        began = time.monotonic()
        try:
            early, late = self._run(bursts, after_burst)
        except (RunFailed, tensorferry.Error) as error:
            raise RunFailed(
                f"{self._crash() or error}\nwith seed {self._seed}, at fault {self._faults.total()}, "
                f"after {', '.join(self._latest)}"
            ) from None
        checked, failed = self._counts_of("checked"), self._counts_of("failed")
        report_ms = [seconds * 1e3 for seconds in self._report_times] or [0.0]
        return Figures(
            seed=self._seed,
            seconds=time.monotonic() - began,
            faults=dict(self._faults),
            kills=self._faults["kill"],
            freezes=self._counts["freezes"],
            checked_transfers=sum(checked.values()) + self._counts["fallbacks"],
            checked_by_path=checked,
            checked_notifications=self._counts["notifications"],
            failed_transfers=failed,
            falls=self._counts["fallbacks"],
            refused_calls=self._counts["refusals"],
            median_report_ms=statistics.median(report_ms),
            slowest_report_ms=max(report_ms),
            early=early,
            late=late,
        )

    def _run(self, bursts: Sequence[Sequence[str]], after_burst: Callable[[int], None]) -> tuple[Usage, Usage]:
        self._members = {number: self._start(number) for number in range(self._setup.peers + 1)}
        for number in self._members:
            self._result(number, _START_SECONDS)
        self._call_each(list(self._members), "start", False)
        for number in self._members:
            for path in self._setup.memories:
                self._send_invitations(number, path)
        # A `tcp` link has data sockets, and its agent threads for them, only after its first large transfer. Faults
        # keep replacing links and agents, so only now can all of them be sure to have those.
        self._require_recovery(with_full_rounds=True)
        early = self._call(SURVIVOR, "settled_usage")
        for index, burst in enumerate(bursts):
            for kind in burst:
                self._inject(kind)
            self._require_recovery()
            if index <= len(bursts) // 4:
                early = early.peak_with(self._call(SURVIVOR, "usage"))
            after_burst(self._faults.total())
        # Each member waits for its forked children.
        return early, [self._call(number, "settled_usage") for number in self._members][SURVIVOR]

    def _counts_of(self, prefix: str) -> dict[str, int]:
        return {key.split()[1]: count for key, count in self._counts.items() if key.startswith(prefix)}

    def _start(self, number: int) -> Worker:
        seed = self._random.getrandbits(62)
        return Worker(self._member_type, number, self._setup, seed, self._announcer, forked=True)

    def _kill_all(self) -> None:
        for worker in (*self._members.values(), *self._successors.values()):
            worker.kill()

    def _crash(self) -> str | None:
        """The others may notice a crash first, but it is the cause."""
        time.sleep(0.2)
        for number, worker in self._members.items():
            if number != self._dying and (status := worker.process.exitcode) is not None:
                return f"{name_of(number)} crashed, with {signal.Signals(-status).name if status < 0 else status}"
        return None

    def _signal(self, number: int, which: signal.Signals) -> None:
        pid = self._members[number].process.pid
        assert pid is not None
        if self._members[number].process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, which)
        self._counts["freezes"] += which == signal.SIGSTOP

    def _begin(self, number: int, method: str, *arguments: object) -> None:
        self._members[number].begin("do", method, *arguments)

    def _result(self, number: int, least_timeout: float = 0) -> Any:
        limit = max(
            self._setup.hang_timeout * 1.5, least_timeout
        )  # A member's own limits come first, since it knows more.
        try:
            return self._members[number].result(limit)
        except TimeoutError:
            self._signal(number, signal.SIGUSR2)  # It prints its stacks.
            raise RunFailed(f"{name_of(number)} hangs: no answer in {limit:g} s") from None

    def _call(self, number: int, method: str, *arguments: object) -> Any:
        self._begin(number, method, *arguments)
        return self._result(number)

    def _call_each(self, numbers: Sequence[int], method: str, *arguments: object) -> list[Any]:
        for number in numbers:
            self._begin(number, method, *arguments)
        return [self._result(number) for number in numbers]

    def _require_recovery(self, with_full_rounds: bool = False) -> None:
        everyone = list(self._members)
        streams = [stream for sent in self._call_each(everyone, "recover", with_full_rounds) for stream in sent]
        self._call_each(everyone, "await_notifications", streams + self._owed)
        self._counts += sum(self._call_each(everyone, "take_counts"), Counter())
        self._owed.clear()
        self._excused.clear()

    def _with_partners(self, number: int, path: str | None) -> list[int]:
        return sorted({number, *self._setup.partners(number, path or "any")})

    def _excuse(self, number: int, path: str | None) -> None:
        if not {(number, path), (number, None)} & self._excused:
            self._excused.add((number, path))
            self._call_each(self._with_partners(number, path), "excuse", path, number)

    def _invite(self, owner: int, path: str, initiator: int) -> None:
        self._begin(initiator, "meet", path, owner, self._call(owner, "invite", path, initiator))

    def _send_invitations(self, number: int, path: str) -> None:
        for partner in self._setup.partners(number, path):
            self._invite(number, path, partner)

    def _introduce(self, number: int, path: str) -> None:
        """In both directions."""
        self._send_invitations(number, path)
        for partner in self._setup.partners(number, path):
            self._invite(partner, path, number)

    def _pause(self) -> None:
        time.sleep(self._random.uniform(0, _LONGEST_PAUSE))

    def _inject(self, kind: str) -> None:
        is_death = kind in ("kill", "exec", "exit")
        number = self._random.randint(1 if is_death else SURVIVOR, self._setup.peers)
        paths = [path for path, kinds in self._setup.memories.items() if kind != "remap" or "chunked" in kinds]
        path = self._random.choice(paths)
        self._latest.append(f"{kind} of {name_of(number)}" + ("" if is_death else f" on {path}"))
        self._faults[kind] += 1
        for each in self._with_partners(number, None if is_death else path):
            self._begin(each, "start_round", None if is_death else path, number)
        if is_death:
            self._replace(number, kind)
        elif kind in SHORTAGES:
            self._run_short(number, path, kind)
        elif kind in ("fork", "interrupt"):
            self._call(number, kind, path)
        else:
            getattr(self, f"_inject_{kind}")(number, path)

    def _inject_signal(self, number: int, path: str) -> None:
        for _ in range(10):
            self._signal(number, signal.SIGUSR1)
            time.sleep(1e-4)

    def _inject_freeze(self, number: int, path: str) -> None:
        with self._frozen(number):
            partner = self._random.choice(self._setup.partners(number, path))
            if partner != number and self._random.random() < 0.3:
                self._call(partner, "interrupt", path)
            self._pause()

    @contextlib.contextmanager
    def _frozen(self, number: int) -> Iterator[None]:
        self._signal(number, signal.SIGSTOP)
        yield
        self._signal(number, signal.SIGCONT)

    def _run_short(self, number: int, path: str, what: str) -> None:
        if "ucx" in self._setup.memories:  # UCX itself may abort if a shortage begins while it is setting up a link.
            self._call_each(self._with_partners(number, "ucx"), "await_links", "ucx", number)
        self._excuse(number, None)
        self._begin(number, "run_short", what, path, self._random.uniform(0.002, 2 * _LONGEST_PAUSE))
        partner, connects = self._random.choice(self._setup.partners(number, path)), self._random.random() < 0.5
        multiprocessing.connection.wait(
            [self._shortage_begun, self._members[number].process.sentinel], self._setup.hang_timeout
        )
        if self._shortage_begun.poll():  # Else its result says why not.
            self._shortage_begun.recv_bytes()
            if partner != number and connects:
                self._call(partner, "reconnect", path, number)
        self._result(number)

    def _inject_remap(self, number: int, path: str) -> None:
        """As an engine does, it stops its transfers first, and keeps its registrations and peers."""
        self._call_each(self._with_partners(number, path), "pause", path, number)
        self._call(number, "remap", path)
        self._introduce(number, path)

    def _inject_remove_peer(self, number: int, path: str) -> None:
        self._excuse(number, path)
        self._call(number, "reconnect", path, number)

    def _inject_cancel(self, number: int, path: str) -> None:
        self._excuse(number, path)
        self._call(number, "cancel", path)

    def _inject_revoke(self, number: int, path: str) -> None:
        self._excuse(number, path)
        partner = self._random.choice(self._setup.partners(number, path))
        self._call(number, "dismiss", path, partner)
        self._pause()
        self._invite(number, path, partner)

    def _inject_restart(self, number: int, path: str) -> None:
        self._excuse(number, path)
        self._call(number, "restart", path)
        self._introduce(number, path)

    def _replace(self, number: int, how: str) -> None:
        """Ends a peer's process, and starts another under its name."""
        self._excuse(number, None)
        worker, paths = self._members[number], [path for path in self._setup.memories if path != "local"]
        if number not in self._successors:
            self._successors[number] = self._start(number)
        self._counts += self._call(number, "take_counts")
        if how == "exit":
            self._owed += self._call(number, "take_streams")
        for each in _BEFORE_A_KILL[(self._faults["kill"] - 1) % len(_BEFORE_A_KILL)] if how == "kill" else ():
            self._signal(number, each)
            self._pause()
        self._dying, died_at = number, time.monotonic()
        self._signal(number, signal.SIGKILL) if how == "kill" else self._begin(number, how)
        self._report_times.append(self._call(SURVIVOR, "await_loss", number, died_at))
        for path in paths:
            self._call(SURVIVOR, "dismiss", path, number)
        if how == "exit":
            worker.process.join(self._setup.hang_timeout)
        worker.kill()
        if (status := worker.process.exitcode) != (0 if how == "exit" else -signal.SIGKILL):
            raise RunFailed(f"{name_of(number)} crashed or hung at its {how}, with status {status}")
        self._members[number], self._successors[number] = self._successors[number], self._start(number)
        self._dying = None
        self._begin(number, "start", True)
        for path in self._setup.memories:
            self._introduce(number, path)
