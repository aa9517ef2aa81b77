"""The host's time for one eager low-latency dispatch and combine through `deep_ep`, as vLLM calls them outside a graph.

On a GPU the clock stops before the stream is waited for, so the kernels' own time is left out. On the CPU a call does
its work before it returns, so the batch there is one short token.
"""

from __future__ import annotations

import importlib
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from tensorferry.cli.run import STANDINS

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TOKENS, HIDDEN, EXPERTS, TOP_K = (128, 7168, 32, 8) if HAS_GPU else (1, 128, 2, 2)
ROUNDS = 60
STEPS = 50  # Too few to fill the stream's queue, where a launch would wait for the GPU.


def run_steps(buffer: Any, batch: tuple[Any, ...], hooks: bool) -> tuple[Any, Any]:
    """Gives what the last step received, and its sums."""
    x, ids, weights, y = batch
    for _ in range(STEPS):
        received, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS, return_recv_hook=hooks)
        if hooks:
            hook()
        sums, _, hook = buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=hooks)
        if hooks:
            hook()
    return received, sums


def check(batch: tuple[Any, ...], received: tuple[Any, Any], sums: Any) -> None:
    x, ids, weights, _ = batch
    expert = int(ids[0, 0])
    sent = x[(ids == expert).any(1)].float()
    rows, scales = (each[expert, : len(sent)].float() for each in received)
    torch.testing.assert_close(rows * scales.repeat_interleave(128, 1), sent, rtol=0.07, atol=0.01)
    expected = (weights * (ids + 1)).sum(1, keepdim=True).expand(TOKENS, HIDDEN)
    torch.testing.assert_close(sums.float(), expected, rtol=0.01, atol=0)


def main() -> None:
    sys.path.insert(0, str(STANDINS))
    deep_ep = importlib.import_module("deep_ep")
    dist.init_process_group("gloo", store=dist.HashStore(), world_size=1, rank=0)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, 1, EXPERTS)
    buffer = deep_ep.Buffer(dist.group.WORLD, num_rdma_bytes=size, low_latency_mode=True)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device=DEVICE)
    weights, ids = torch.rand(TOKENS, EXPERTS, device=DEVICE).topk(TOP_K)
    answers = torch.arange(1, EXPERTS + 1, device=DEVICE).bfloat16()  # Expert e answers e + 1 to every token.
    batch = x, ids, weights, answers[:, None, None].repeat(1, TOKENS, HIDDEN)
    for hooks in (False, True):
        check(batch, *run_steps(buffer, batch, hooks))
        times = []
        for _ in range(ROUNDS):
            if HAS_GPU:
                torch.cuda.synchronize()
            start = time.perf_counter()
            run_steps(buffer, batch, hooks)
            times.append((time.perf_counter() - start) / STEPS * 1e6)
        name = f"{DEVICE}, {'with' if hooks else 'without'} receive hooks"
        print(f"{name}: {statistics.median(times):.1f} µs a pair (best round {min(times):.1f})")
    buffer.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
