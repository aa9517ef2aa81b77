"""What the stand-ins for DeepEP V2 and NCCL-EP add to the native dispatch and combine, in a replayed graph.

All ranks share this process and one GPU. NCCL refuses that, so the ranks of NCCL-EP meet through the tests' own
communicator, which this compiles.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from tensorferry import moe
from tensorferry.cli.run import STANDINS
from tensorferry.testing.moe.devices import Cuda
from tensorferry.testing.moe.replay import Replay
from tensorferry.testing.moe.scenario import Model, Scenario

ROOT = Path(__file__).parents[1]
MODEL = Model(hidden=7168, top_k=8, experts=256, sm_budget=0)
Step = Callable[[], Any]  # Dispatches and combines, and gives the sums.


class Communicator(ctypes.Structure):
    _fields_ = (("rank", ctypes.c_int), ("ranks", ctypes.c_int), ("board", ctypes.c_void_p))

    @property
    def ptr(self) -> int:
        return ctypes.addressof(self)


@dataclass
class Rank:
    """The same tokens and results for the native calls and for a stand-in."""

    number: int
    shape: moe.Shape
    sms: int
    device: Any
    inputs: list[Any]
    results: Any

    @classmethod
    def make(cls, number: int, scenario: Scenario) -> Rank:
        device, shape = Cuda(), scenario.shape(MODEL)
        sms = torch.cuda.get_device_properties().multi_processor_count // scenario.ranks
        inputs = [device.upload(values) for values in scenario.batch(MODEL, number)]
        rows = shape.max_rows + shape.alignment  # DeepEP rounds its output up.
        return cls(number, shape, sms, device, inputs, torch.randn(rows, shape.hidden, device="cuda").bfloat16())

    def results_for(self, rows: Any) -> Any:
        return self.results[: rows.numel() // self.shape.hidden].view(rows.shape)


def native(rank: Rank, meeting: Any, cleanup: contextlib.ExitStack, routes_first: bool = False) -> Step:
    exchange = cleanup.enter_context(moe.Exchange(rank.number, rank.shape, store=meeting.server, sm_budget=rank.sms))
    exchange.connect()
    is_packed = rank.shape.layout == "packed"

    def step() -> Any:
        if routes_first:
            exchange.route(rank.inputs[1])
        got = exchange.dispatch(*rank.inputs, row_weights=is_packed)
        return exchange.combine(rank.results_for(got.rows), got.handle, weighted=not is_packed)

    return step


def deep_ep_v2(rank: Rank, meeting: Any, cleanup: contextlib.ExitStack) -> Step:
    shape = rank.shape
    group = SimpleNamespace(rank=lambda: rank.number, size=lambda: shape.ranks, get_group_store=lambda: meeting.store)
    buffer = importlib.import_module("deep_ep").ElasticBuffer(
        group, num_max_tokens_per_rank=shape.max_tokens, hidden=shape.hidden, num_topk=shape.top_k
    )
    cleanup.callback(buffer.destroy)
    options = {"num_experts": MODEL.experts, "expert_alignment": shape.alignment, "do_expand": shape.layout == "packed"}

    def step() -> Any:
        rows, _, _, handle, _ = buffer.dispatch(*rank.inputs, num_sms=rank.sms, do_cpu_sync=False, **options)
        return buffer.combine(rank.results_for(rows), handle)[0]

    return step


def nccl_ep(rank: Rank, meeting: Any, cleanup: contextlib.ExitStack) -> Step:
    ep, shape, stream = meeting.ep, rank.shape, rank.device.stream.cuda_stream
    config = ep.GroupConfig(
        algorithm=ep.Algorithm(shape.layout == "flat"),
        num_experts=MODEL.experts,
        max_dispatch_tokens_per_rank=shape.max_tokens,
        max_recv_tokens_per_rank=shape.ranks * shape.max_tokens,
        max_token_bytes=2 * shape.hidden,
        max_num_sms=rank.sms,
    )
    group = ep.Group.create(meeting.communicators[rank.number], config)
    cleanup.callback(group.destroy)
    x, ids, weights = map(ep.Tensor, rank.inputs)
    handle = group.create_handle(ep.Layout[shape.layout.upper()], ids, stream=stream)
    cleanup.callback(handle.destroy)

    is_expert_major = shape.layout == "expert_major"
    axes = (
        [shape.max_rows] if shape.layout == "flat" else [shape.experts_per_rank if is_expert_major else shape.ranks, -1]
    )
    rows, sums = (
        torch.empty_like(rank.results[: shape.max_rows]).view(*axes, shape.hidden),
        torch.empty_like(rank.inputs[0]),
    )
    fields = {"tokens": rows}
    if not is_expert_major:
        for name, dtype in (("topk_idx", torch.int32), ("topk_weights", torch.float32)):
            fields[name] = rows.new_empty((*rows.shape[:-1], shape.top_k), dtype=dtype)
    outputs = ep.DispatchOutputs(**{name: ep.Tensor(tensor) for name, tensor in fields.items()})
    inputs = ep.DispatchInputs(tokens=x, topk_weights=None if is_expert_major else weights)
    results = ep.CombineInputs(tokens=ep.Tensor(rank.results_for(rows)))
    returned = ep.CombineOutputs(tokens=ep.Tensor(sums), topk_weights=weights if is_expert_major else None)
    # TensorRT-LLM asks for the experts' global ids.
    info = ep.LayoutInfo(recv_topk_idx_kind=ep.ExpertIdKind["GLOBAL" if shape.layout == "rank_major" else "AUTO"])

    def step() -> Any:
        handle.update(ids, stream=stream)
        handle.dispatch(inputs, outputs, layout_info=info, stream=stream)
        handle.combine(results, returned, stream=stream)
        return sums

    return step


def measure(make_step: Callable[..., Step], ranks: list[Rank], ep: Any) -> tuple[float, list[Any]]:
    """Gives the seconds of a step, and each rank's sums."""
    board = ctypes.create_string_buffer(1 << 20)
    communicators = [Communicator(rank.number, len(ranks), ctypes.addressof(board)) for rank in ranks]
    cleanups = [contextlib.ExitStack() for _ in ranks]
    sums: dict[int, Any] = {}
    with moe.StoreServer() as server, ThreadPoolExecutor(len(ranks)) as threads:
        meeting = SimpleNamespace(server=server, store=dist.HashStore(), communicators=communicators, ep=ep)
        steps = list(threads.map(lambda rank, cleanup: make_step(rank, meeting, cleanup), ranks, cleanups))
        torch.cuda.synchronize()

        def run(number: int) -> None:
            sums[number] = steps[number]()

        replay = Replay([(rank.device, functools.partial(run, rank.number)) for rank in ranks])
        seconds = replay.seconds()
        found = [sums[rank.number].cpu() for rank in ranks]
        list(threads.map(contextlib.ExitStack.close, cleanups))
    return seconds, found


def run_with_test_communicator() -> int:
    """In a new process, so that it comes before the NCCL that PyTorch loads."""
    with tempfile.TemporaryDirectory() as folder:
        sources = ROOT / "tests/fake_nccl/nccl.c", f"-I{ROOT}/compat/nccl_ep/without_nccl"
        library = f"{folder}/communicator.so"
        subprocess.run(["cc", "-shared", "-fPIC", *sources, "-o", library], check=True)
        # With fewer connections the ranks' streams would share queues.
        environment = os.environ | {"LD_PRELOAD": library, "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
        return subprocess.run([sys.executable, __file__], env=environment, check=False).returncode


def main() -> None:
    if not hasattr(ctypes.CDLL(None), "fake_nccl_barrier"):
        sys.exit(run_with_test_communicator())
    sys.path.insert(0, str(STANDINS))
    ep = importlib.import_module("nccl.ep")
    cases = [
        (deep_ep_v2, "flat"),
        (deep_ep_v2, "packed"),
        *((nccl_ep, layout) for layout in ("expert_major", "rank_major", "flat")),
    ]
    print(f"{'128 BF16 tokens a rank':40}{'Native, µs':>14}{'Stand-in, µs':>14}{'More':>8}")
    for count in (1, 8):
        for make_step, layout in cases:
            ranks = [Rank.make(number, Scenario("", count, layout=layout)) for number in range(count)]
            # NCCL-EP's high-throughput handles know their counts before the dispatch, which takes an exchange.
            same_work = functools.partial(native, routes_first=(make_step, layout) == (nccl_ep, "flat"))
            (base, expected), (seconds, found) = (measure(each, ranks, ep) for each in (same_work, make_step))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            name = f"{make_step.__name__}, {layout}, {count} rank{'s' * (count > 1)}"
            print(f"{name:40}{base * 1e6:14.1f}{seconds * 1e6:14.1f}{seconds / base - 1:8.1%}", flush=True)


if __name__ == "__main__":
    main()
