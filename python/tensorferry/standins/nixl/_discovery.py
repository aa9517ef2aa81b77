"""NIXL's metadata exchange, whose calls return at once, over the agent's, which wait."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import tensorferry
from nixl import _types as types
from nixl._failures import failure
from nixl.logging import get_logger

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


class Errands:
    """Runs calls in the background, in order for each place, so that a dead one holds up no other."""

    def __init__(self) -> None:
        self._has_etcd = bool(etcd_endpoints())
        self._lock = threading.Lock()
        self._waiting: dict[tuple[str, str], deque[tuple[str, Callable[[], object]]]] = {}
        self._unattended: deque[tuple[str, str]] = deque()
        self._threads = 0
        self._count = 0

    def add(self, listener: str, what: str, call: Callable[[], object], subject: str = "") -> None:
        """Calls to etcd about different subjects do not wait for each other."""
        if not listener and not self._has_etcd:
            raise failure("INVALID_PARAM", "there is no IP address, and NIXL_ETCD_ENDPOINTS is not set")
        place = listener, "" if listener else subject
        with self._lock:
            if place not in self._waiting:
                self._unattended.append(place)
            calls = self._waiting.setdefault(place, deque())
            if subject and calls and calls[-1][0] == what:  # Programs repeat a fetch until it has worked.
                return
            if self._count >= _MOST_WAITING:
                raise failure("BACKEND", f"{_MOST_WAITING} metadata calls are waiting already")
            calls.append((what, call))
            self._count += 1
            if self._unattended and self._threads < _MOST_THREADS:
                self._threads += 1
                threading.Thread(target=self._work, name="tf-metadata", daemon=True).start()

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
                what, call = self._waiting[place].popleft()
                self._count -= 1
            try:
                call()
            except tensorferry.Error as error:
                logger.error("Cannot %s: %s", what, error)
