"""Waiting that Ctrl-C can interrupt, and waiting in asyncio."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tensorferry import _core

if TYPE_CHECKING:
    import asyncio

_SLICE = 0.25


def wait_slices(timeout: float | None) -> Iterator[float]:
    """Cuts a timeout into native waits, between which Python runs its signal handlers."""
    left = math.inf if timeout is None else timeout
    end = time.monotonic() + left
    while left > _SLICE:
        yield _SLICE
        left = max(end - time.monotonic(), 0.0)
    yield left


def _running_loop() -> asyncio.AbstractEventLoop:
    import asyncio  # Slow to import, and whoever awaits has it already.

    return asyncio.get_running_loop()


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


class _Watcher:
    """The transfers that one event loop is awaiting."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queue = _core.EndQueue()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.queue.descriptor(), self._wake)

    def _wake(self) -> None:
        for token in self.queue.take():
            _resolve(self.futures.get(token))


_watchers: dict[asyncio.AbstractEventLoop, _Watcher] = {}
_tokens = itertools.count()


async def until_ended(transfer: _core.Transfer) -> None:
    loop = _running_loop()
    watcher = _watchers.get(loop) or _watchers.setdefault(loop, _Watcher(loop))
    token = next(_tokens)
    watcher.futures[token] = future = loop.create_future()
    try:
        watcher.queue.watch(transfer, token)
        await future
    finally:
        del watcher.futures[token]
        if not watcher.futures:
            loop.remove_reader(_watchers.pop(loop).queue.descriptor())


async def until_readable(descriptor: int) -> None:
    loop = _running_loop()
    future = loop.create_future()
    own = os.dup(descriptor)  # A loop keeps one reader for each descriptor.
    try:
        loop.add_reader(own, _resolve, future)
        await future
    finally:
        loop.remove_reader(own)
        os.close(own)
