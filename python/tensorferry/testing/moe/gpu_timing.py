"""Times graph replays of dispatch and combine, with all ranks in this process and on one GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

from tensorferry import moe
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import reference
from tensorferry.testing.moe.devices import Cuda
from tensorferry.testing.moe.partitions import CudaOnStream, partitions
from tensorferry.testing.moe.replay import Replay
from tensorferry.testing.moe.scenario import Model, Scenario, Timing, link_bytes

_FLUSH_BYTES = 256 << 20
_CHECKED_TOKENS = 32

_ONE = Scenario("1 rank, 1 token", tokens=1)
_MANY = Scenario("1 rank, 128 tokens")
_SPLIT = Scenario("1 rank, 1 token, no bypass", tokens=1, calls="split")
_EIGHT = Scenario("8 ranks, 128 tokens, one stream", ranks=8, calls="split")
_STREAMS = Scenario("", ranks=8, layout="rank_major", format="bf16", calls="streams")
SCENARIOS = (
    _ONE,
    _ONE.with_table(),
    _MANY,
    _MANY.with_table(),
    _SPLIT,
    replace(_SPLIT, name="1 rank, 128 tokens, no bypass", tokens=128),
    Scenario("1 rank, 128 tokens, cold cache", cold=True),
    replace(_EIGHT, name="8 ranks, 1 token, one stream", tokens=1),
    _EIGHT,
    replace(_EIGHT, name="8 ranks, with bypass", rows_stay=True),
    replace(_EIGHT, name="8 ranks, results in send buffers", zero_copy=True),
    replace(_EIGHT, name="8 ranks, skewed", skewed=True),
    replace(_EIGHT, name="8 ranks, cold cache", cold=True),
    replace(_EIGHT, name="8 ranks, rank-major", layout="rank_major"),
    replace(_EIGHT, name="8 ranks at once on 8 streams", calls="streams"),
    replace(_STREAMS, name="1 x 1, rank-major BF16", ranks=1, tokens=1),
    replace(_STREAMS, name="8 x 1, rank-major BF16", tokens=1),
    replace(_STREAMS, name="8 x 128, rank-major BF16"),
    *(replace(_STREAMS, name=f"{n} x 128, rank-major BF16, zero copy", ranks=n, zero_copy=True) for n in (2, 4, 8)),
    replace(_STREAMS, name="8 x 128, rank-major FP8, zero copy", format="fp8", zero_copy=True),
    Scenario("1 rank, 4096 tokens, packed", tokens=4096, layout="packed"),
    Scenario("1 rank, 4096 tokens, packed, no bypass", tokens=4096, layout="packed", calls="split"),
)


class _Rank:
    def __init__(self, rank: int, model: Model, scenario: Scenario, device: Cuda, store: moe.StoreServer) -> None:
        self.device, self._format, shape = device, scenario.format, scenario.shape(model)
        # Ranks that wait at the same time must all fit on the GPU.
        share = torch.cuda.get_device_properties().multi_processor_count // scenario.ranks
        if scenario.partitioned:
            share = partitions(scenario.ranks).sms
        budget = min(model.sm_budget or share, share) if scenario.calls == "streams" else model.sm_budget
        options: dict[str, Any] = {
            "sm_budget": budget,
            "link": scenario.link,
            "moe_send_buffer_mib": scenario.send_buffer_mib(model),
        }
        self.exchange = moe.Exchange(rank, shape, store=store, stream=device.stream, **options)
        self._rows_stay = scenario.rows_stay
        self.batch = scenario.batch(model, rank)
        self._inputs = [device.upload(values) for values in self.batch]
        self.arrivals = self.exchange.dispatch(*self._inputs, format=self._format)
        with torch.cuda.stream(device.stream):
            self._y = torch.zeros_like(self.arrivals.rows, dtype=torch.bfloat16)
        self._sums = self.exchange.combine(self._y, self.arrivals.handle)
        self._find_slots: Callable[[], Any] = lambda: self._inputs[1]

    def place_experts(self, model: Model, scenario: Scenario) -> None:
        """For a connected rank: check() would report a lookup from before."""
        self._find_slots = scenario.slot_finder(model, self.exchange, self._inputs[1])

    def _routed_inputs(self) -> tuple[Any, Any, Any]:
        return self._inputs[0], self._find_slots(), self._inputs[2]

    def dispatch(self) -> None:
        self.arrivals = self.exchange.dispatch(*self._routed_inputs(), format=self._format, out=self.arrivals)

    def combine(self) -> None:
        self.exchange.combine(self._y, self.arrivals.handle, out=self._sums)

    def send_dispatch(self) -> moe.Pending[Any]:
        pending = self.exchange.send_dispatch(
            *self._routed_inputs(), format=self._format, out=self.arrivals, rows_stay=self._rows_stay
        )
        self.arrivals = pending.output
        return pending

    def send_combine(self) -> moe.Pending[Any]:
        return self.exchange.send_combine(self._y, self.arrivals.handle, out=self._sums, rows_stay=self._rows_stay)

    def answer_with_arrivals(self) -> None:
        self._y.copy_(self.arrivals.rows)
        self._sums.zero_()

    def check(self) -> None:
        """The tests check every bit. This shows that the timed graph does the work."""
        self.exchange.check()
        x, ids, weights = (values[-_CHECKED_TOKENS:] for values in self.batch)
        if self._format == "bf16":
            rows = reference.from_bf16(x)
        else:
            rows = torch.from_numpy(reference.quantize(x, self._format)[0]).view(torch.float8_e4m3fn).float().numpy()
        hosts = [len(set(each)) for each in ids // self.exchange.shape.experts_per_rank]
        factors = np.array(hosts) if self.arrivals.ranges is None else weights.sum(1)
        if not np.allclose(self._sums[-_CHECKED_TOKENS:].float().cpu(), rows * factors[:, None], rtol=0.02):
            raise RunFailed(f"rank {self.exchange.rank} got wrong sums")


class _ZeroCopyRank(_Rank):
    """The kernels that would write its send buffers are the model's, so copies stand for them only in the check."""

    fills = False

    def __init__(self, rank: int, model: Model, scenario: Scenario, device: Cuda, store: moe.StoreServer) -> None:
        super().__init__(rank, model, scenario, device, store)
        self._tokens, self._results = [self._inputs[0]], [self._y]
        if scenario.returns_fp8:
            self._tokens = [device.upload(each) for each in reference.quantize(self.batch.x, self._format)]
            with torch.cuda.stream(device.stream):
                self._results = [torch.zeros_like(self.arrivals.rows), torch.ones_like(self.arrivals.scales)]
        self._y = self._results[0]

    def _in_send_buffer(self, sources: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """Gives the rows, and the keywords for their scales."""
        (sizes, dtype), *scales = ((each.shape, each.dtype) for each in sources)
        arrays = self.exchange.send_buffer(sizes, dtype, scales=scales[0] if scales else None)
        arrays = list(arrays) if scales else [arrays]
        for array, source in zip(arrays, sources, strict=True) if self.fills else ():
            self.device.copy(array, source)
        return arrays[0], {"format": self._format, "scales": arrays[1]} if scales else {}

    def dispatch(self) -> None:
        x, keywords = self._in_send_buffer(self._tokens)
        self.arrivals = self.exchange.dispatch(x, *self._routed_inputs()[1:], out=self.arrivals, **keywords)

    def combine(self) -> None:
        y, keywords = self._in_send_buffer(self._results)
        self.exchange.combine(y, self.arrivals.handle, out=self._sums, **keywords)

    def send_combine(self) -> moe.Pending[Any]:
        y, keywords = self._in_send_buffer(self._results)
        return self.exchange.send_combine(y, self.arrivals.handle, out=self._sums, **keywords)


def _replay(ranks_by_stream: Sequence[Sequence[_Rank]], step: Callable[[Sequence[_Rank]], object]) -> Replay:
    return Replay([(ranks[0].device, functools.partial(step, ranks)) for ranks in ranks_by_stream])


@contextlib.contextmanager
def _connected_ranks(model: Model, scenario: Scenario) -> Iterator[list[_Rank]]:
    with moe.StoreServer() as store, contextlib.ExitStack() as stack:
        ranks: list[_Rank] = []
        for number in range(scenario.ranks):
            if scenario.partitioned:
                device: Cuda = CudaOnStream(partitions(scenario.ranks).streams[number])
            else:
                device = Cuda() if scenario.calls == "streams" or not ranks else ranks[0].device
            ranks.append((_ZeroCopyRank if scenario.zero_copy else _Rank)(number, model, scenario, device, store))
            stack.enter_context(ranks[-1].exchange)
        with ThreadPoolExecutor(len(ranks)) as threads:
            list(threads.map(lambda rank: rank.exchange.connect(), ranks))
        for rank in ranks:
            rank.place_experts(model, scenario)
        yield ranks
        torch.cuda.synchronize()


def measure(model: Model, scenario: Scenario) -> Timing:
    with _connected_ranks(model, scenario) as ranks:
        ranks_by_stream = [[rank] for rank in ranks] if scenario.calls == "streams" else [ranks]
        scratch = torch.zeros(_FLUSH_BYTES // 4 if scenario.cold else 0, device="cuda")
        flush = scratch.sum if scenario.cold else lambda: None
        flush()
        flush_seconds = _replay(ranks_by_stream, lambda _: flush()).seconds() if scenario.cold else 0

        def step(operations: Sequence[str], stream_ranks: Sequence[_Rank]) -> None:
            for operation in operations:
                flush()
                if scenario.calls == "split":
                    for pending in [getattr(rank, f"send_{operation}")() for rank in stream_ranks]:
                        pending.receive()
                else:
                    getattr(stream_ranks[0], operation)()

        def replay_of(*operations: str) -> Replay:
            return _replay(ranks_by_stream, functools.partial(step, operations))

        def run_with_filled_buffers() -> None:
            with mock.patch.object(_ZeroCopyRank, "fills", True):
                filling = replay_of("dispatch", "combine")
            filling.launch()
            torch.cuda.synchronize()

        dispatches = replay_of("dispatch")  # Kept, since its memory holds the routing for the combines.
        dispatch = dispatches.seconds() - flush_seconds
        combine = replay_of("combine").seconds() - flush_seconds
        if scenario.zero_copy:
            run_with_filled_buffers()
        for rank in ranks:
            rank.answer_with_arrivals()
        torch.cuda.synchronize()
        if scenario.zero_copy:
            run_with_filled_buffers()  # The timed graph then moves real rows, if not the right ones.
        pair = replay_of("dispatch", "combine").seconds() - 2 * flush_seconds
        if scenario.zero_copy:
            run_with_filled_buffers()
        for rank in ranks:
            rank.check()
    buffer_bytes = scenario.shape(model).buffer_bytes() + (2 * scenario.send_buffer_mib(model) << 20)
    return Timing(scenario.name, pair, dispatch, combine, buffer_bytes, *link_bytes(model, scenario))
