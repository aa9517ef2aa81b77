from __future__ import annotations

import enum
import itertools
import math
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from tensorferry import _core
from tensorferry._agent import spell_settings
from tensorferry._arrays import stream_handle
from tensorferry._errors import Error, ErrorCode, invalid
from tensorferry.moe import _combine, _dispatch, _placement
from tensorferry.moe._arrivals import Arrivals, Handle
from tensorferry.moe._combine import CombineCall, Signals, biases_of
from tensorferry.moe._dispatch import DispatchCall
from tensorferry.moe._libraries import Library, is_compiling, is_traced, library_in_use, library_of
from tensorferry.moe._pending import Pending
from tensorferry.moe._send_buffer import arrays_in_send_buffer
from tensorferry.moe._shape import Shape, natural, number_of
from tensorferry.moe._store import AnyStore

_CPU = -1
_LINKS = ("mapped", "proxy", "network")

# A PyTorch operator can take no object, so it finds its exchange by a number.
EXCHANGES: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class RankState(enum.Enum):
    """What one rank knows of another. Only an active rank is sent to or waited for.

    A rank that is TIMED_OUT, MISMATCHED or GONE has been dropped, and only connect() makes it active again.
    """

    UNCONNECTED = 0
    ACTIVE = 1
    MASKED = 2
    TIMED_OUT = 3
    MISMATCHED = 4
    GONE = 5


class RankReport(NamedTuple):
    """One rank of the group, as this rank sees it."""

    state: RankState  #: Only an ACTIVE rank takes part in operations.
    link: str | None  #: "mapped", "network" or "proxy"; None for this rank and for one that is not connected.
    reason: str  #: Why the link is not a faster one.


def _device_number(device: object) -> int | None:
    if device is None:
        return None
    if isinstance(device, int):
        return natural("device", device)
    match = re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))
    if match is None:
        raise invalid(f"device is {device!r}; it must be 'cpu', 'cuda', 'cuda:N' or a number")
    return _CPU if match[0] == "cpu" else int(match[1]) if match[1] else _core.default_gpu() or 0


def _rank_list(ranks: int | Iterable[int]) -> list[int]:
    return [natural("a rank", rank) for rank in (ranks if isinstance(ranks, Iterable) else [ranks])]


def _checked(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must be the `handle` of a dispatch's arrivals, not {type(handle).__name__}")
    return handle


def _torch_calls() -> Any:
    """Imported late, since PyTorch is optional."""
    from tensorferry.moe import _torch_calls

    return _torch_calls


class Exchange:
    """One rank of a group that exchanges tokens.

    An operation (a dispatch or a combine) involves every rank whose state is ACTIVE, and all of those must make the
    same operations in the same order. On a GPU, calls queue work on `stream`, or else on the current stream of the
    arrays' library. On the CPU they return when it is done.
    """

    # For the stand-ins, whose callers have no receive_all(): a call first finishes those that Ctrl-C ended.
    _finishes_interrupted_calls = False
    _counted: Arrivals | None = None  # On its way from one PyTorch operator to the next.
    _load_sizes: tuple[int, ...] | None = None  # Once there is a placement.

    def __init__(
        self,
        rank: int,
        shape: Shape,
        *,
        store: object = None,
        device: object = None,
        stream: object = None,
        name: str = "moe",
        timeout: float = 30,
        nan_for_missing: bool = False,
        sm_budget: int = 0,
        link: str | None = None,
        in_flight: int = 2,
        message_bytes: int = 0,
        allow_fabric: bool = True,
        **settings: object,
    ) -> None:
        if not isinstance(shape, Shape):
            raise TypeError(f"shape must be a Shape, not {type(shape).__name__}")
        self.rank = natural("rank", rank)
        self.shape = shape
        self._fixed_stream = None if stream is None else stream_handle(stream, "stream")
        self._library: Library | None = None
        self._pending: dict[_core.MoeProgress, Pending[Any]] = {}
        self._native = _core.Exchange(
            self.rank,
            shape._native,
            natural("message_bytes", message_bytes, 63),
            natural("in_flight", in_flight),
            _device_number(device),
            natural("sm_budget", sm_budget),
            timeout,
            bool(nan_for_missing),
            AnyStore(store),
            name,
            None if link is None else number_of("link", link, _LINKS),
            bool(allow_fabric),
            spell_settings(settings),
        )
        self._device = self._native.device()
        self._number = next(_numbers)
        EXCHANGES[self._number] = self

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`."""
        return "cpu" if self._device == _CPU else f"cuda:{self._device}"

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Delivers what was sent, within the timeout, leaves the group and frees the buffers.

        No graph that uses the exchange may run, now or later.
        """
        self._native.close()
        self._pending.clear()

    def connect(self, ranks: int | Iterable[int] | None = None, *, active: bool = True, timeout: float = 300) -> None:
        """Makes a new link to each of the ranks, by default to all. It waits for them to name this rank too."""
        chosen = range(self.shape.ranks) if ranks is None else ranks
        self._native.connect(_rank_list(chosen), self._stream(), bool(active), timeout)

    def disconnect(self, ranks: int | Iterable[int]) -> None:
        """Ends the links to these ranks, once what was sent on them has arrived or the timeout has passed."""
        self._native.disconnect(_rank_list(ranks), self._stream())

    def mask(self, ranks: int | Iterable[int]) -> None:
        """Makes operations skip these ranks, but keeps their links.

        Two ranks must mask, and unmask, each other between the same two operations.
        """
        self._native.set_masked(_rank_list(ranks), True, self._stream())

    def unmask(self, ranks: int | Iterable[int]) -> None:
        """Makes masked ranks active again. A dropped rank needs connect() instead."""
        self._native.set_masked(_rank_list(ranks), False, self._stream())

    def set_timeout(self, seconds: float) -> None:
        """Sets how long an operation waits for a silent rank before it drops it, for captured graphs too."""
        self._native.set_timeout(seconds, self._stream())

    def read_mask(self, out: Any) -> None:
        """Fills an int32 array on the device with 0 for each active rank and 1 for each other, in stream order."""
        library = library_of(out, "out")
        address = library.check("out", out, ("int32",), (self.shape.ranks,), written=True)
        self._native.read_mask(address, self._stream(library))

    def ranks(self) -> list[RankReport]:
        """The state and the link of each rank, as of the operations that have finished."""
        return [
            RankReport(RankState(state), None if link is None else _LINKS[link], reason)
            for state, link, reason in self._native.ranks()
        ]

    def check(self) -> None:
        """Raises for the ranks that were dropped, and the bad input that the device met, since the last call.

        It goes on raising for a dropped rank until that is masked, disconnected or connected again.
        """
        if is_compiling():
            _torch_calls().check(self)
        else:
            self._native.check()

    def send_buffer(self, sizes: Sequence[int], dtype: Any, *, scales: tuple[Sequence[int], Any] | None = None) -> Any:
        """An array for the `x` or `y` of one operation, which mapped peers then read in place.

        It may be written from now, in stream order, until it is sent. With the sizes and the type of `scales`, it is a
        pair of arrays. The setting `moe_send_buffer_mib` says how large they may be.
        """
        arrays = arrays_in_send_buffer(self, [(sizes, dtype)] if scales is None else [(sizes, dtype), scales])
        return arrays[0] if scales is None else tuple(arrays)

    def set_placement(self, table: Any, *, experts: int) -> None:
        """Says which of `experts` each slot holds, in stream order and for captured graphs too.

        `table` is [slots] or [layers, slots], with -1 for an empty slot. Slot s is on rank s // experts_per_rank. All
        ranks must set the same table between the same two operations. The first call waits for the stream, cannot be
        captured, and fixes the numbers of layers and experts.
        """
        _placement.set_placement(self, table, experts)

    def find_slots(self, ids: Any, *, layer: int = 0, out: Any = None) -> Any:
        """Gives the `ids` for a dispatch: for each choice, the slot of one of its expert's replicas on an active rank.

        check() raises for an expert that has no such replica.
        """
        find = _torch_calls().find_slots if is_compiling() else _placement.find_slots
        return find(self, ids, layer, out)

    def read_load(self, out: Any, *, reset: bool = False) -> None:
        """Fills an int64 array on the device with how often this rank's find_slots() has met each expert.

        It is [experts] or [layers, experts], as the table is. `reset` starts the counts anew, in stream order.
        """
        _placement.read_load(self, out, reset)

    def route(
        self,
        ids: Any,
        weights: Any = None,
        *,
        rows: int | Literal["exact"] | None = None,
        shape: Shape | None = None,
        row_weights: bool = False,
    ) -> Arrivals:
        """A dispatch without rows. It gives the counts, and a handle for dispatches that need not route again."""
        call = DispatchCall(None, ids, weights, "opaque", None, rows, shape, row_weights=row_weights)
        run = _torch_calls().dispatch if is_traced(ids, weights) else _dispatch.dispatch
        return run(self, call, None)

    def dispatch(
        self,
        x: Any,
        ids: Any,
        weights: Any = None,
        *,
        format: str = "bf16",
        scales: Any = None,
        rows: int | Literal["exact"] | None = None,
        shape: Shape | None = None,
        out: Arrivals | None = None,
        global_scale: Any = None,
        tiled_scales: bool = False,
        row_weights: bool = False,
        zeroed: bool = False,
        view: bool = False,
        sm_budget: int = 0,
    ) -> Arrivals:
        """Sends each token to the ranks of its experts, and returns the tokens for this rank's.

        With an earlier dispatch's handle in place of `ids`, the rows take the very places that its rows took. With
        `view`, the rows and their scales arrive in the next send buffer, from which a combine can send them in place.
        """
        options = global_scale, tiled_scales, row_weights, sm_budget, zeroed, view
        call = DispatchCall(x, ids, weights, format, scales, rows, shape, *options)
        run = _torch_calls().dispatch if is_traced(x, weights, scales) else _dispatch.dispatch
        return run(self, call, out)

    def send_dispatch(
        self,
        x: Any,
        ids: Any,
        weights: Any = None,
        *,
        format: str = "bf16",
        scales: Any = None,
        rows: int | None = None,
        shape: Shape | None = None,
        out: Arrivals | None = None,
        rows_stay: bool = False,
        global_scale: Any = None,
        tiled_scales: bool = False,
        row_weights: bool = False,
        zeroed: bool = False,
        view: bool = False,
        sm_budget: int = 0,
    ) -> Pending[Arrivals]:
        """The send phase of dispatch(), after which its input may be reused.

        `rows_stay` promises to leave `x` and `scales` alone until the receive phase, which saves a copy of own tokens.
        """
        options = global_scale, tiled_scales, row_weights, sm_budget, zeroed, view
        call = DispatchCall(x, ids, weights, format, scales, rows, shape, *options)
        send = _torch_calls().send_dispatch if is_traced(x, weights, scales) else _dispatch.send_dispatch
        return send(self, call, out, bool(rows_stay))

    def combine(
        self,
        y: Any,
        handle: Handle,
        weights: Any = None,
        *,
        out: Any = None,
        bias: Any = None,
        format: str | None = None,
        scales: Any = None,
        weighted: bool = True,
        carry_weights: Any = None,
        signals: Signals | None = None,
        sm_budget: int = 0,
    ) -> Any:
        """Sends the experts' results back, and returns the sum for each of this rank's tokens.

        With `carry_weights` it returns a pair: the sums, and those weights as [tokens, top_k].
        """
        biases = biases_of(bias)
        call = CombineCall(
            y, _checked(handle), weights, format, scales, weighted, carry_weights, signals, sm_budget, biases
        )
        is_for_torch = is_traced(y, weights, scales, handle._weights_to_differentiate, *biases)
        return (_torch_calls().combine if is_for_torch else _combine.combine)(self, call, out)

    def send_combine(
        self,
        y: Any,
        handle: Handle,
        weights: Any = None,
        *,
        out: Any = None,
        rows_stay: bool = False,
        format: str | None = None,
        scales: Any = None,
        weighted: bool = True,
        carry_weights: Any = None,
        signals: Signals | None = None,
        sm_budget: int = 0,
    ) -> Pending[Any]:
        """The send phase of combine(), after which its input may be reused.

        `rows_stay` promises to leave `y` alone until the receive phase, which saves a copy of own rows.
        """
        call = CombineCall(y, _checked(handle), weights, format, scales, weighted, carry_weights, signals, sm_budget)
        is_for_torch = is_traced(y, weights, scales, handle._weights_to_differentiate)
        send = _torch_calls().send_combine if is_for_torch else _combine.send_combine
        return send(self, call, out, bool(rows_stay))

    def receive_all(self) -> list[Any]:
        """Receives whatever is in flight, as after an exception between two phases, and gives the outputs in order.

        That includes a dispatch() or combine() that Ctrl-C ended after it had sent. Leave its input alone until then.
        """
        unfinished = list(self._pending.values())
        for pending in unfinished:
            if not pending._progress.is_received():
                pending._receive()
        return [pending.receive() for pending in unfinished]  # Only now, so that another Ctrl-C loses no output.

    def _begin_call(self, library: Library) -> None:
        self._library = library
        if self._finishes_interrupted_calls and self._pending:
            for pending in [each for each in self._pending.values() if each._is_of_whole_call]:
                pending.receive()

    def _require_own(self, handle: Handle) -> None:
        if handle._exchange_number != self._number:
            raise Error(ErrorCode.STALE, "the handle belongs to another exchange")

    def _progress_of(self, handle: Handle) -> _core.MoeProgress:
        self._require_own(handle)
        if handle._progress is None:
            handle._library = library_of(handle._routing, "handle")
            progress, routing = _core.MoeProgress(), handle._library.address(handle._routing)
            sizes = handle._tokens, math.prod(handle._leading_sizes)
            self._native.restore_dispatch(progress, handle._shape._native, routing, *sizes, handle._has_weights)
            handle._progress = progress
        return handle._progress

    def _synchronize(self) -> None:
        """Waits for the stream. The array libraries' own waits do not end at Ctrl-C."""
        if self._device != _CPU:
            _core.drain_stream(self._device, self._stream())

    def _stream(self, library: Library | None = None) -> int:
        if self._device == _CPU or self._fixed_stream is not None:
            return self._fixed_stream or 0
        return (library or self._library or library_in_use(self._device)).stream()
