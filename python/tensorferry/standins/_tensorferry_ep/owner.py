"""What the buffers of all DeepEP versions have: exchanges, and a communication stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from _tensorferry_ep.events import EventHandle, EventOverlap
from tensorferry import moe
from tensorferry._errors import Error, ErrorCode
from tensorferry.moe._store import AnyStore


class ExchangeOwner:
    """Its exchanges are sized in bytes: the shape comes with each call."""

    _allow_fabric = True

    def __init__(self, rank: int, store: object, explicitly_destroy: bool) -> None:
        self.rank, self.group_size = rank, 0
        self.explicitly_destroy = explicitly_destroy
        self._exchanges: list[moe.Exchange] = []
        self.runtime: object = self._exchanges  # Callers only ask whether it is None.
        self._store = AnyStore(store)
        self._device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
        self._comm_stream = None if self._device == "cpu" else torch.cuda.Stream(priority=-1)

    def _new_exchange(self, name: str, total_bytes: int, in_flight: int, **options: Any) -> moe.Exchange:
        message_bytes = total_bytes // self.group_size // in_flight
        self._exchanges.append(
            self._unowned_exchange(name, self.rank, self.group_size, message_bytes, in_flight, **options)
        )
        return self._exchanges[-1]

    def _unowned_exchange(
        self, name: str, rank: int, ranks: int, message_bytes: int, in_flight: int, **options: Any
    ) -> moe.Exchange:
        if self.runtime is None:
            raise Error(ErrorCode.RELEASED, "the buffer has been destroyed")
        least = moe.Shape(ranks=ranks, experts_per_rank=1, hidden=8, top_k=1, max_tokens=1)
        options |= {"in_flight": in_flight, "message_bytes": message_bytes, "allow_fabric": self._allow_fabric}
        exchange = moe.Exchange(rank, least, store=self._store, device=self._device, name=name, **options)
        exchange._finishes_interrupted_calls = True
        return exchange

    def destroy(self) -> None:
        self.runtime = None
        for exchange in self._exchanges:
            exchange.close()

    def get_comm_stream(self) -> Any:
        return self._comm_stream

    @contextlib.contextmanager
    def _beside_compute(self, previous: Any, async_finish: bool, used: list[Any]) -> Iterator[EventOverlap]:
        """With async_finish the block runs on the communication stream. It adds the tensors it makes to `used`."""
        finished = EventOverlap()
        event = getattr(previous, "event", previous)
        changes_stream = async_finish and self._comm_stream is not None and not torch.compiler.is_dynamo_compiling()
        compute = torch.cuda.current_stream() if changes_stream else None
        if compute is not None and event is None:
            event = EventHandle()
        with contextlib.nullcontext() if compute is None else torch.cuda.stream(self._comm_stream):
            if event is not None:
                event.current_stream_wait()
            yield finished
            finished.event = EventHandle() if async_finish else None
        for tensor in used if compute is not None else ():
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(compute)
                tensor.record_stream(self._comm_stream)
