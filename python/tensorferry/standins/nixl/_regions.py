"""An agent's registered memory, which NIXL names by address and length alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TypeAlias

import tensorferry
from nixl._failures import failure
from nixl._forks import Locked
from tensorferry._memory import Memory

_Range: TypeAlias = tuple[int, int]


class Regions(Locked):
    def __init__(self, agent: tensorferry.Agent) -> None:
        super().__init__()
        self._agent = agent
        self._copies: dict[_Range, list[tensorferry.Region]] = {}  # Oldest first.

    def register(self, ranges: Iterable[_Range], memory: Memory) -> None:
        added: list[tensorferry.Region] = []
        with contextlib.ExitStack() as rollback:
            for address, length in ranges:
                added.append(self._agent.register_address(address, length, memory=memory))
                rollback.callback(self._agent.deregister, added[-1])
            rollback.pop_all()
        with self._lock:
            for region in added:
                self._copies.setdefault((region.address, region.length), []).append(region)

    def deregister(self, ranges: Iterable[_Range]) -> None:
        """After a failure or Ctrl-C the whole list counts as registered still, so the same call can be repeated."""
        taken: list[tensorferry.Region] = []
        try:
            with self._lock:
                for address, length in ranges:
                    copies = self._copies_of(address, length)
                    taken.append(copies.pop(0))  # Lists use the newest copy of a range, so it goes last.
                    if not copies:
                        del self._copies[address, length]
            for region in taken:
                self._deregister_once(region)
        except BaseException:
            with self._lock:
                for region in reversed(taken):
                    self._copies.setdefault((region.address, region.length), []).insert(0, region)
            raise

    def newest(self, ranges: Iterable[_Range]) -> list[tensorferry.Region]:
        with self._lock:
            return [self._copies_of(address, length)[-1] for address, length in ranges]

    def _deregister_once(self, region: tensorferry.Region) -> None:
        try:
            self._agent.deregister(region)
        except tensorferry.Error as error:
            if error.code is not tensorferry.ErrorCode.NOT_REGISTERED:  # Else an earlier try got this far.
                raise

    def _copies_of(self, address: int, length: int) -> list[tensorferry.Region]:
        if copies := self._copies.get((address, length)):
            return copies
        raise failure("NOT_FOUND", f"the {length} bytes at {address:#x} were not registered as one descriptor")
