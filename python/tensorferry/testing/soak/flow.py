"""The transfers and notifications that one agent keeps sending to one partner, and the check of each transfer."""

from __future__ import annotations

import contextlib
import math
import os
import struct
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import tensorferry
from tensorferry import ErrorCode, Run
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.soak.memory import SLOT, SMALLEST_PIECE, Memory, source_pieces

# How a call may fail while its process is short of something.
REFUSALS = (tensorferry.Error, MemoryError)
MESSAGE = struct.Struct("<8sQ")  # A stream's id and the message's number in it.

_PIECES = (SMALLEST_PIECE, 4096, 32768, 262144)
_PAUSE_AFTER_FAILURE = 0.005
# Of a flow that no fault has come near, which leaves the cores to those where one has.
_PAUSE_AT_REST = 0.5
# No fault explains these.
_NEVER_EXCUSED = (ErrorCode.CORRUPTED, ErrorCode.REFUSED, ErrorCode.BAD_METADATA, ErrorCode.INVALID_ARGUMENT)


class Offer(NamedTuple):
    source: int
    salt: int
    lent: int


class Invitation(NamedTuple):
    """What an agent tells a partner."""

    start: bytes  # Differs for each start of the agent.
    metadata: bytes
    token: bytes
    offers: dict[str, Offer]  # By kind of memory.


@dataclass
class Stream:
    """The notifications from one start of an agent to one start of another. Only accepted ones take a number."""

    receiver: bytes
    id: bytes = field(default_factory=lambda: os.urandom(8))
    sent: int = 0

    def next_message(self) -> bytes:
        return MESSAGE.pack(self.id, self.sent)


class Conditions(NamedTuple):
    """What an agent's flows share."""

    path: str
    memories: dict[str, Memory]
    hang_timeout: float
    random: np.random.Generator
    counts: Counter[str]


class Task(NamedTuple):
    """Reads and writes reach different regions, which can fall back and recover each by itself."""

    kind: str  # Of memory.
    writes: bool


class _Round:
    """A read of random pieces, or a write of them under the lease and then a read of what was written."""

    def __init__(self, task: Task, invitation: Invitation, place: int, conditions: Conditions, is_full: bool) -> None:
        random = conditions.random
        self.task, self._token, self._offer = task, invitation.token, invitation.offers[task.kind]
        self.start, self._memory = invitation.start, conditions.memories[task.kind]
        self._copy = self._memory.copy_slot(place)
        self._piece = _PIECES[random.integers(len(_PIECES))]
        exponent = 1 if is_full else random.random() ** 2  # Mostly few pieces, to leave time for the faults.
        count = round((SLOT // self._piece) ** exponent)
        self._order, self._places = (random.choice(SLOT // self._piece, count, replace=False) for _ in range(2))
        self._writes, self._is_bulk = task.writes, random.random() < 0.05
        self.transfers_left = 2 if self._writes else 1
        self.paths: set[str | None] = set()
        self._checked_length = min(count * self._piece + SMALLEST_PIECE, SLOT)  # What follows must stay zero.
        self._memory.clear(self._copy, self._checked_length)

    def post(self, agent: tensorferry.Agent, peer: tensorferry.Peer, notify: bytes) -> tensorferry.Transfer:
        is_write = self.transfers_left == 2
        local = agent.prepare(self._pieces_at(self._memory.source if is_write else self._copy))
        remote = peer.prepare(self._pieces_at(self._offer.lent if self._writes else self._offer.source))
        transfer = agent.make_transfer(
            "write" if is_write else "read",
            local,
            remote,
            self._order if is_write else np.arange(len(self._order)),
            self._places if self._writes else self._order,
            loan=peer.borrow(self._token) if self._writes else None,
        )
        return transfer.post(notify=notify, priority="bulk" if self._is_bulk else "normal")

    def wrong_bytes(self) -> int:
        expected = source_pieces(self._memory.salt if self._writes else self._offer.salt, self._piece, self._order)
        found = self._memory.read(self._copy, self._checked_length)
        return int(np.count_nonzero(found[: len(expected)] != expected) + np.count_nonzero(found[len(expected) :]))

    def _pieces_at(self, address: int) -> Run:
        return Run(address, self._piece, self._piece, SLOT // self._piece)

    def __str__(self) -> str:
        what = "write and read" if self._writes else "read"
        return f"a {what} of {len(self._order)} pieces of {self._piece} bytes in {self.task.kind} memory"


class Flow:
    """It never blocks: step() takes it as far as it can go."""

    def __init__(self, name: str, agent: tensorferry.Agent, place: int, conditions: Conditions) -> None:
        self._name, self._agent, self._place, self._conditions = name, agent, place, conditions
        self._invitation: Invitation | None = None
        self._peer: tensorferry.Peer | None = None
        self._round: _Round | None = None
        self._resume_at = self._posted_at = 0.0
        self._posted_stream = Stream(b"")
        self._hurried_rounds = 0
        self.stream = Stream(b"")
        self.transfer: tensorferry.Transfer | None = None
        self.is_excused = False  # A fault may make its transfers fail, or take a slower path.
        self.tasks = [Task(kind, writes) for kind in conditions.memories for writes in (False, True)]
        self.unproven: set[Task] = set()  # Those for which it owes a round on its own path.
        self.pauses_after_success = False
        self.has_full_rounds = False  # Each moves a whole slot.
        self.failed_at = self.worked_at = 0.0  # The latter is when its last transfer to succeed was posted.
        self.last_trouble = "no transfer has ended"

    def __str__(self) -> str:
        return self._name

    @property
    def is_paused(self) -> bool:
        return self._resume_at == math.inf

    @property
    def is_resting(self) -> bool:
        return self._round is None and self._resume_at - time.monotonic() > _PAUSE_AFTER_FAILURE

    def get_ready(self) -> None:
        """Prepares a round for the next step to post, and has another follow it."""
        self._resume_at, self._hurried_rounds = 0.0, 2
        self._advance_round()

    def start_round(self) -> None:
        """Starts a round for a fault to hit."""
        self.get_ready()
        self.step()

    def meet(self, invitation: Invitation) -> None:
        earlier, self._invitation = self._invitation, invitation
        self._resume_at, self.pauses_after_success = 0.0, False
        if earlier is None or earlier.start != invitation.start:
            self.stream, self._peer = Stream(invitation.start), None
            self._connect()
            if earlier is not None:
                with contextlib.suppress(tensorferry.Error):
                    self._agent.add_peer(earlier.metadata)  # Late, so it must change nothing.

    def await_mappings(self) -> None:
        """An agent maps all of a peer's VRAM in the background, also what no transfer has needed yet."""
        if self._peer is not None:
            self._peer.paths()

    def remove_peer(self) -> None:
        """The next post adds it again."""
        if self._peer is not None:
            self._agent.remove_peer(self._peer)
            self._peer = None

    def step(self, is_short: bool = False) -> None:
        """During a shortage it calls only the library, since the checks need memory and the GPU themselves."""
        try:
            self.collect()
            if not is_short:
                self._advance_round()
            if self.transfer is None and self._round and self._round.transfers_left and self._is_due():
                self._post(self._round)
        except REFUSALS as error:
            self._fail(error, is_short)

    def _advance_round(self) -> None:
        if self._round and not self._round.transfers_left:
            self._check(self._round)
        if self._round is None and self._invitation and self._is_due():
            tasks = sorted(self.unproven or self.tasks)
            task = tasks[self._conditions.random.integers(len(tasks))]
            self._round = _Round(task, self._invitation, self._place, self._conditions, self.has_full_rounds)

    def collect(self) -> None:
        """Takes the result of a transfer that has ended."""
        if self.transfer is None or self._round is None:
            return
        if self.transfer.poll():
            self._round.paths.add(self.transfer.stats.path)
            self._round.transfers_left -= 1
            self._posted_stream.sent += 1
            self.worked_at = self._posted_at
            self.transfer = None
        else:
            self._fail_if_hung("has not ended")

    def _is_due(self) -> bool:
        return time.monotonic() >= self._resume_at

    def _connect(self) -> tensorferry.Peer:
        assert self._invitation is not None
        self._peer = self._peer or self._agent.add_peer(self._invitation.metadata)
        return self._peer

    def _post(self, current: _Round) -> None:
        if current.start != self.stream.receiver:  # It was meant for an earlier start of the partner.
            self._round = None
            return
        peer = self._connect()
        if self._conditions.random.random() < 0.5:
            peer.notify(self.stream.next_message())
            self.stream.sent += 1
        self._posted_at, self._posted_stream = time.monotonic(), self.stream
        self.transfer = current.post(self._agent, peer, self.stream.next_message())

    def _fail(self, error: tensorferry.Error | MemoryError, is_short: bool) -> None:
        self.failed_at, self.last_trouble = time.monotonic(), f"{type(error).__name__}: {error}"
        code = error.code if isinstance(error, tensorferry.Error) else ErrorCode.SYSTEM
        if not self.is_excused or code in _NEVER_EXCUSED:
            raise RunFailed(f"{self}: no fault explains {code.name} in {self._round}: {error}")
        if self.transfer is not None:
            try:
                self.transfer.cancel(0)
            except REFUSALS:
                return self._fail_if_hung("has failed but not stopped")
        self._conditions.counts[f"failed {code.name}"] += 1
        self.transfer, self._resume_at = None, time.monotonic() + _PAUSE_AFTER_FAILURE
        if not is_short:  # Else it is tried again.
            self._round = None

    def _fail_if_hung(self, state: str) -> None:
        if time.monotonic() - self._posted_at > self._conditions.hang_timeout:
            raise RunFailed(f"{self} hangs: {self._round} {state} after {self._conditions.hang_timeout:g} s")

    def _check(self, ended: _Round) -> None:
        self._round = None
        if wrong := ended.wrong_bytes():
            raise RunFailed(f"{self}: {ended} succeeded with {wrong} wrong bytes")
        if ended.paths == {self._conditions.path}:
            self._conditions.counts[f"checked {self._conditions.path}"] += 1
            self.unproven.discard(ended.task)
        else:
            self.last_trouble = f"{ended} took {' and '.join(map(str, ended.paths))}"
            if not self.is_excused:
                raise RunFailed(f"{self}: no fault explains why {self.last_trouble}")
            self._conditions.counts["fallbacks"] += 1
        self._hurried_rounds -= 1
        if self.pauses_after_success:
            self._resume_at = math.inf
        elif self._hurried_rounds <= 0 and not self.unproven:
            self._resume_at = time.monotonic() + _PAUSE_AT_REST
