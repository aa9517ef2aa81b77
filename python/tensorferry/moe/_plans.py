"""Remembers what was checked and worked out for a call, since the next layer makes one just like it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tensorferry import _core

_Plan = TypeVar("_Plan")
MOST_PLANS = 2048  # A server needs one for each size of batch.

#: For an exact type, functions that give all that a plan may depend on, in values that never change.
READERS: dict[type, tuple[Callable[[Any], object], ...]] = {}


class Plans(Generic[_Plan]):
    """Calls `make` once for each signature of its arguments, and every time for arguments that have none.

    A signature covers every argument: None, booleans, integers, strings, tuples, and the types of READERS. So a plan
    must depend on nothing else, such as an address, and must keep no array alive.
    """

    def __init__(self, make: Callable[..., _Plan]) -> None:
        self._make = make
        self._known: dict[object, _Plan] = {}

    def find(self, *arguments: object) -> _Plan:
        try:
            signature = _core.signature(READERS, arguments)
        except Exception:  # A sparse tensor has no strides, for one. The checks name what is wrong.
            signature = None
        if signature is None:
            return self._make(*arguments)
        plan = self._known.get(signature)
        if plan is None:
            plan = self._make(*arguments)
            if len(self._known) >= MOST_PLANS:
                self._known.clear()  # Unlike dropping the oldest, this needs no lock and costs a hit nothing.
            self._known[signature] = plan
        return plan
