from __future__ import annotations

from typing import Generic, TypeVar

_Native = TypeVar("_Native")


class AgentBound(Generic[_Native]):
    """A native object together with its agent, which would be closed if it were collected."""

    __slots__ = ("_agent", "_native")

    def __init__(self, agent: object, native: _Native) -> None:
        self._agent = agent
        self._native = native
