"""NIXL's metadata exchange, whose calls return at once, over the agent's, which wait."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from nixl import _types as types
from nixl._failures import failure
from nixl.logging import get_logger
from tensorferry import _core

_MOST_WAITING = 65536
_MOST_THREADS = 64

logger = get_logger(__name__)


def etcd_endpoints() -> str:
    return os.environ.get("NIXL_ETCD_ENDPOINTS", "").strip() or os.environ.get("TENSORFERRY_ETCD", "").strip()


def discovery_settings(config: types.nixlAgentConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"listener_port": config.listenPort if config.useListenThread else None}
    if endpoints := os.environ.get("NIXL_ETCD_ENDPOINTS", "").strip():
        settings |= {"etcd": endpoints, "etcd_prefix": os.environ.get("NIXL_ETCD_NAMESPACE") or "/nixl/agents/"}
    return settings


def listener_at(ip_addr: str, port: int) -> str:
    """Empty stands for etcd."""
    if ip_addr:
        host = f"[{ip_addr}]" if ":" in ip_addr and not ip_addr.startswith("[") else ip_addr
        return f"{host}:{port or types.DEFAULT_COMM_PORT}"
    return ""


class Errand(NamedTuple):
    what: str
    call: Callable[[], object]
    subject: str = ""  # The peer of a fetch.
    holds_up_exit: bool = False

    def run(self) -> None:
        try:
            self.call()
        except Exception as error:
            logger.error("Cannot %s: %s", self.what, error)


class _Exit:
    """Gives withdrawals a few seconds to go out, since programs make them just before they end."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.awaited: set[Errand] = set()
        self.has_begun = False
        self._is_armed = False

    def arm(self) -> None:
        """Call it once there is an agent: exit handlers run last to first, and an earlier one closes the agents."""
        if self._is_armed:
            return
        self._is_armed = True
        atexit.register(self._wait)
        # Its forked workers end without running those handlers.
        if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
            multiprocessing.util.Finalize(None, self._wait, exitpriority=0)

    def _wait(self) -> None:
        if self.has_begun:
            return
        self.has_begun = True
        end = time.monotonic() + _core.STOP_TIMEOUT
        while self.awaited and time.monotonic() < end:
            time.sleep(0.002)
        for errand in list(self.awaited):
            logger.error("Cannot %s: the process is ending", errand.what)


_exit = _Exit()


class Errands:
    """Runs calls in the background, in order for each place, so that a dead one holds up no other."""

    def __init__(self) -> None:
        self._has_etcd = bool(etcd_endpoints())
        self._lock = threading.RLock()
        self._waiting: dict[tuple[str, str], deque[Errand]] = {}
        self._unattended: deque[tuple[str, str]] = deque()
        self._threads = 0
        self._count = 0
        _exit.arm()

    def add(self, listener: str, errand: Errand) -> None:
        """Calls to etcd about different subjects do not wait for each other."""
        if not listener and not self._has_etcd:
            raise failure("INVALID_PARAM", "there is no IP address, and NIXL_ETCD_ENDPOINTS is not set")
        place = listener, "" if listener else errand.subject
        if not (errand.holds_up_exit and _exit.has_begun) and self._enqueue(place, errand):
            return
        if not errand.holds_up_exit:
            raise failure("BACKEND", f"cannot {errand.what}: no thread can be started")
        errand.run()

    def _enqueue(self, place: tuple[str, str], errand: Errand) -> bool:
        """False if there is no thread for it. Python 3.12 starts none in an exit handler."""
        with self._lock:
            calls = self._waiting.get(place)
            if errand.subject and calls and calls[-1].what == errand.what:  # Programs repeat a fetch until it works.
                return True
            if self._count >= _MOST_WAITING:
                raise failure("BACKEND", f"{_MOST_WAITING} metadata calls are waiting already")
            if calls is None:
                if not self._add_thread():
                    return False
                calls = self._waiting[place] = deque()
                self._unattended.append(place)
            self._count += 1
            calls.append(errand)
            if errand.holds_up_exit:
                _exit.awaited.add(errand)
        return True

    def _add_thread(self) -> bool:
        if self._threads < _MOST_THREADS:
            self._threads += 1
            try:
                threading.Thread(target=self._work, name="tf-metadata", daemon=True).start()
            except (RuntimeError, MemoryError):
                self._threads -= 1
        return self._threads > 0

    def _work(self) -> None:
        place = None
        while True:
            with self._lock:
                while place is None or not self._waiting[place]:
                    if place is not None:
                        del self._waiting[place]
                    if not self._unattended:
                        self._threads -= 1
                        return
                    place = self._unattended.popleft()
                errand = self._waiting[place].popleft()
                self._count -= 1
            errand.run()
            _exit.awaited.discard(errand)
