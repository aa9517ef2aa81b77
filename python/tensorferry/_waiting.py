"""Waiting in asyncio."""

from __future__ import annotations

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorferry import _core

if TYPE_CHECKING:
    import asyncio


def _running_loop() -> asyncio.AbstractEventLoop:
    import asyncio  # Slow to import, and whoever awaits has it already.

    return asyncio.get_running_loop()


def _resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


def _add_reader(loop: asyncio.AbstractEventLoop, descriptor: int, callback: Callable[[], None]) -> Callable[[], object]:
    """Gives the call that removes it. That does nothing in a forked child, which shares its parent's epoll set."""
    process = os.getpid()
    loop.add_reader(descriptor, callback)
    return lambda: os.getpid() == process and loop.remove_reader(descriptor)


class _Watcher:
    """The transfers that one event loop is awaiting."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queue = _core.EndQueue()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.stop = _add_reader(loop, self.queue.descriptor(), self._wake)

    def _wake(self) -> None:
        for token in self.queue.take():
            _resolve(self.futures.get(token))


# Weak, because a loop may be closed while it has waiters.
_watchers: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Watcher] = weakref.WeakValueDictionary()
_tokens = itertools.count()


async def until_ended(waiters: _core.EndWaiters) -> None:
    loop = _running_loop()
    watcher = _watchers.get(loop) or _watchers.setdefault(loop, _Watcher(loop))
    token = next(_tokens)
    watcher.futures[token] = future = loop.create_future()
    try:
        waiters.add(watcher.queue, token)
        await future
    finally:
        waiters.remove(token)
        del watcher.futures[token]
        if not watcher.futures:
            _watchers.pop(loop, None)
            watcher.stop()


async def until_readable(descriptor: int) -> None:
    loop = _running_loop()
    future = loop.create_future()
    with contextlib.ExitStack() as cleanup:
        own = os.dup(descriptor)  # A loop keeps one reader for each descriptor.
        cleanup.callback(os.close, own)
        cleanup.callback(_add_reader(loop, own, lambda: _resolve(future)))
        await future
