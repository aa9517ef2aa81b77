from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from tensorferry import _core

if TYPE_CHECKING:
    from tensorferry.moe._exchange import Exchange

_Output = TypeVar("_Output")


class Pending(Generic[_Output]):
    """An operation between its send phase and its receive phase. `output` is what receive() fills and returns."""

    _is_of_whole_call = False  # Of a dispatch() or combine() that raised, whose caller does not have this object.

    def __init__(
        self,
        exchange: Exchange,
        progress: _core.MoeProgress,
        output: _Output,
        receive_phase: Callable[[_core.MoeProgress, list[int], int], None],
        fields: list[int],
        read: object,
    ) -> None:
        self.output = output
        self._exchange, self._progress, self._kept_alive = exchange, progress, read
        self._receive_phase, self._fields = receive_phase, fields

    def receive(self) -> _Output:
        """Runs the receive phase and returns `output`. After Ctrl-C it may be called again."""
        unfinished = self._exchange._pending
        if not (self._progress.is_received() and self._progress in unfinished):
            self._receive()
        self._kept_alive = None
        unfinished.pop(self._progress, None)
        return self.output

    def _receive(self) -> None:
        self._receive_phase(self._progress, self._fields, self._exchange._stream())

    def _send(self, send_phase: Callable[..., None], *arguments: object) -> Pending[_Output]:
        try:
            send_phase(self._progress, *arguments)
        finally:
            self._keep_if_sent()
        return self

    def _keep_whole_call(self) -> None:
        self._is_of_whole_call = True
        self._keep_if_sent()

    def _keep_if_sent(self) -> None:
        if self._progress.is_sent():
            self._exchange._pending[self._progress] = self


class Finished(Pending[_Output]):
    """Under torch.compile both phases run at once, so the receive phase has nothing left to do."""

    def __init__(self, output: _Output) -> None:
        self.output = output

    def receive(self) -> _Output:
        return self.output
