"""Lets a call that makes several operations be taken up again after an interrupt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorferry import moe


class Steps:
    """Remembers the operations' outputs. When the call is run anew, none that has been sent is sent again."""

    def __init__(self) -> None:
        self._outputs: list[Any] = []
        self._next = 0
        self._latest: moe.Exchange | None = None
        self._is_resumed = False

    def run(self, exchange: moe.Exchange, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._next == len(self._outputs):
            self._latest = exchange
            unfinished = exchange.receive_all() if self._is_resumed else []
            self._outputs.append(unfinished[0] if unfinished else operation(*arguments, **keywords))
        self._next += 1
        return self._outputs[self._next - 1]

    def rewind(self) -> bool:
        """False if nothing has been sent, so that there is nothing to take up."""
        self._next, self._is_resumed = 0, True
        return bool(self._outputs or (self._latest and self._latest._pending))
