"""One process of a soak. Between the supervisor's calls it keeps every flow running."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import itertools
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np

import tensorferry
from tensorferry import _core
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.soak import forks
from tensorferry.testing.soak.endpoint import Endpoint, Setup
from tensorferry.testing.soak.figures import Usage
from tensorferry.testing.soak.flow import REFUSALS, Flow, Invitation, Stream
from tensorferry.testing.soak.shortages import MOST_SPARE, SHORTAGES

_Item = TypeVar("_Item")
_NAP, _LONG_NAP = 0.001, 0.05


class Member:
    needs_polling = False

    def __init__(self, number: int, setup: Setup, seed: int, announcer: Connection) -> None:
        """`announcer` tells the supervisor when a shortage has begun."""
        self._announcer = announcer
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR2)  # For the supervisor, if this process hangs.
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        self._number, self._setup, self._random = number, setup, np.random.default_rng(seed)
        self._counts: Counter[str] = Counter()
        self._children: list[int] = []
        self._failure: Exception | None = None
        self.endpoints = {path: Endpoint(number, path, setup, self._random, self._counts) for path in setup.memories}

    def start(self, is_successor: bool) -> None:
        """Only now are its agents made, so that they are later starts than any that they replace."""
        for endpoint in self.endpoints.values():
            endpoint.start_agent(is_excused=is_successor)
        self.needs_polling = True

    def poll(self) -> float:
        try:
            self._step()
        except Exception as error:
            self._failure, self.needs_polling = error, False
        return _LONG_NAP if all(flow.is_resting for flow in self._flows()) else _NAP

    def do(self, method: str, *arguments: object) -> Any:
        """Every call comes through here, and so learns of what went wrong since the last."""
        if self._failure:
            raise self._failure
        return getattr(self, method)(*arguments)

    def _flows(self, path: str | None = None, member: int | None = None) -> list[Flow]:
        """Those on that path that have that member at either end. None stands for any."""
        return [
            flow
            for own_path, endpoint in self.endpoints.items()
            for partner, flow in endpoint.flows.items()
            if path in (None, own_path) and member in (None, self._number, partner)
        ]

    def _step(self) -> None:
        for endpoint in self.endpoints.values():
            for flow in endpoint.flows.values():
                flow.step()
            endpoint.check(endpoint.agent.notifications())
        self._children = [child for child in self._children if not forks.has_ended(child)]

    def _run_until_none(self, complaints: Callable[[], list[str]]) -> None:
        end = time.monotonic() + self._setup.hang_timeout
        while left := complaints():
            if time.monotonic() > end:
                raise RunFailed(f"after {self._setup.hang_timeout:g} s, {'; '.join(left)}")
            time.sleep(_NAP)
            self._step()

    def invite(self, path: str, partner: int) -> Invitation:
        return self.endpoints[path].invite(partner)

    def meet(self, path: str, partner: int, invitation: Invitation) -> None:
        self.endpoints[path].flows[partner].meet(invitation)

    def dismiss(self, path: str, partner: int) -> None:
        self.endpoints[path].dismiss(partner)

    def start_round(self, path: str | None, member: int) -> None:
        for flow in self._flows(path, member):
            flow.start_round()

    def excuse(self, path: str | None, member: int) -> None:
        for flow in self._flows(path, member):
            flow.is_excused = True

    def pause(self, path: str, member: int) -> None:
        """Until the next meet(). After a failure the other side could still be at work, so each ends with a success."""
        flows = self._flows(path, member)
        for flow in flows:
            flow.pauses_after_success = True
            flow.start_round()
        self._run_until_none(lambda: [f"{flow} fails: {flow.last_trouble}" for flow in flows if not flow.is_paused])
        for flow in flows:  # The driver may crash if memory is unmapped while it is being exported.
            flow.await_mappings()

    def await_links(self, path: str, member: int) -> None:
        """Returns when a new round has succeeded with each, so that none is being set up."""
        flows, began = self._flows(path, member), time.monotonic()
        self.start_round(path, member)
        self._run_until_none(lambda: [f"{flow} fails: {flow.last_trouble}" for flow in flows if flow.worked_at < began])

    def await_loss(self, member: int, died_at: float) -> float:
        """Gives the seconds until every path had reported it."""
        flows = self._flows(None, member)
        self.start_round(None, member)
        self._run_until_none(lambda: [f"{flow} missed its death" for flow in flows if flow.failed_at < died_at])
        return time.monotonic() - died_at

    def recover(self, with_full_rounds: bool) -> list[Stream]:
        """Every flow must work again, on its own path and with each kind of memory. Gives what has been sent."""
        flows = self._flows()
        for flow in flows:
            flow.unproven, flow.has_full_rounds = set(flow.tasks), with_full_rounds
            flow.start_round()
        self._run_until_none(
            lambda: [f"{flow} has not recovered: {flow.last_trouble}" for flow in flows if flow.unproven]
        )
        for flow in flows:
            flow.is_excused = flow.has_full_rounds = False
        return self.take_streams()

    def take_streams(self) -> list[Stream]:
        return [stream for endpoint in self.endpoints.values() for stream in endpoint.take_streams()]

    def await_notifications(self, streams: list[Stream]) -> None:
        self._run_until_none(
            lambda: [
                f"{endpoint} lacks {count} notifications"
                for endpoint in self.endpoints.values()
                if (count := endpoint.missing_notifications(streams))
            ]
        )

    def take_counts(self) -> Counter[str]:
        counts = self._counts.copy()
        self._counts.clear()
        return counts

    def usage(self) -> Usage:
        return Usage()

    def settled_usage(self) -> Usage:
        end = time.monotonic() + 0.3  # Links may still be opening or closing sockets.
        self._run_until_none(lambda: ["a forked child runs"] if self._children or time.monotonic() < end else [])
        return Usage()

    def restart(self, path: str) -> None:
        self.endpoints[path].restart()

    def remap(self, path: str) -> None:
        """The driver may crash if memory is unmapped while it is being registered with a NIC."""
        _core.await_background_work(self.endpoints[path].agent._native)
        self.endpoints[path].remap()

    def remove_peers(self, path: str, member: int) -> None:
        for flow in self._flows(path, member):
            flow.remove_peer()

    def reconnect(self, path: str, member: int) -> None:
        self.remove_peers(path, member)
        self.start_round(path, member)

    def cancel(self, path: str) -> None:
        for flow in self._flows(path):
            if flow.transfer is not None:
                flow.transfer.cancel(self._setup.hang_timeout)

    def fork(self, path: str) -> None:
        transfer = self._flows(path)[0].transfer
        self._children.append(forks.fork(self.endpoints[path].agent, transfer, self._setup.hang_timeout))

    def exec(self) -> None:
        os.execlp("sleep", "sleep", str(self._setup.hang_timeout * 2))

    def exit(self) -> None:
        sys.exit()

    def run_short(self, what: str, path: str, seconds: float) -> None:
        """Posts, connects, registers and makes an agent during the shortage."""
        flows, endpoint = self._flows(), self.endpoints[path]
        spare_agents, regions, memory = [], [], bytearray(4096)
        calls: list[Callable[[], object]] = [
            lambda: self.remove_peers(path, self._number),
            lambda: regions.append(endpoint.agent.register(memory)),
            lambda: spare_agents.append(self._setup.new_agent(None, path)),
        ]
        calls = [call for call in calls if self._random.random() < 0.5]
        for flow in flows:
            if self._random.random() < 0.3:
                flow.get_ready()
        with SHORTAGES[what](int(self._random.integers(MOST_SPARE + 1))):
            self._announcer.send_bytes(b"")
            end = time.monotonic() + seconds
            for call in calls:
                try:
                    call()
                except REFUSALS:
                    self._counts["refusals"] += 1
            while time.monotonic() < end:
                for flow in flows:
                    flow.step(is_short=True)
                time.sleep(_NAP)
        for region in regions:
            endpoint.agent.deregister(region, self._setup.hang_timeout)
        for agent in spare_agents:
            agent.close(self._setup.hang_timeout)

    def interrupt(self, path: str) -> None:
        """Raises KeyboardInterrupt in a blocking call, which must lose nothing."""
        endpoint, choice = self.endpoints[path], self._random.integers(3)
        if choice == 0:
            endpoint.check(self._until_interrupted(endpoint.agent.notifications))
        elif choice == 1:
            self._interrupt_returned_leases(endpoint)
        elif transfer := self._flows(path)[0].transfer:
            with contextlib.suppress(tensorferry.Error):  # The flow will see it too.
                self._until_interrupted(lambda _: [transfer.wait()])

    def _interrupt_returned_leases(self, endpoint: Endpoint) -> None:
        lent = [endpoint.agent.lend([0], seconds) for seconds in self._random.uniform(1e-4, 5e-3, 8)]
        returned = list(self._until_interrupted(endpoint.agent.returned_leases))
        while len(returned) < len(lent) and (taken := endpoint.agent.returned_leases(self._setup.hang_timeout / 2)):
            returned += taken
        if Counter(returned) != Counter(lent):
            raise RunFailed(f"{endpoint}: {len(lent)} leases expired, and {len(returned)} were reported")

    def _until_interrupted(self, take: Callable[[None], list[_Item]]) -> Iterator[_Item]:
        batches: list[list[_Item]] = []
        gc.disable()  # Python drops a KeyboardInterrupt that is raised in a finalizer.
        with contextlib.suppress(KeyboardInterrupt):
            try:
                signal.setitimer(signal.ITIMER_REAL, self._random.uniform(1e-5, 4e-3))
                batches.extend(map(take, itertools.repeat(None)))  # No handler runs between a call and its keeping.
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        gc.enable()
        return itertools.chain.from_iterable(batches)
