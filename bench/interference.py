"""How much the copy kernel slows a matrix product on the same GPU, for each SM budget. Needs PyTorch and a GPU.

The product runs as a graph of many launches. Beside it, 512 MiB of shuffled 32 KiB pieces are copied again and again.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tensorferry

BUDGETS = (2, 4, 8, 10, 12, 16, 32, 0)
PIECE, PIECES = 32 << 10, 16384
WIDTH = 8192
# Rows of the left matrix, and launches in the graph: bound by arithmetic, and bound by memory.
PRODUCTS = {"prefill": (8192, 60), "decode": (64, 1500)}


def capture_products(rows: int, launches: int) -> Callable[[], object]:
    left = torch.randn(rows, WIDTH, dtype=torch.bfloat16, device="cuda")
    weights = torch.randn(4, WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda")
    result = left @ weights[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in range(launches):
            torch.mm(left, weights[launch % len(weights)], out=result)
    return lambda: (graph.replay(), left, weights, result)  # The graph does not keep its tensors alive.


def run_beside(products: Callable[[], object], transfer: tensorferry.Transfer | None) -> tuple[float, float]:
    """Gives the seconds that the products took, and the GB that were copied meanwhile."""
    runs = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        products()
        end.record()
        copied = 0
        while transfer and not end.query():
            copied += transfer.post().wait().bytes
        end.synchronize()
        runs.append((start.elapsed_time(end) / 1e3, copied / 1e9))
    return sorted(runs)[len(runs) // 2]


def make_transfer(agent: tensorferry.Agent, pools: Any) -> tensorferry.Transfer:
    random = np.random.default_rng(1)
    local, remote = (agent.prepare(agent.register(pool).blocks(PIECE)) for pool in pools)
    return agent.make_transfer("read", local, remote, random.permutation(PIECES), random.permutation(PIECES))


def main() -> None:
    pools = torch.randint(0, 256, (2, PIECE * PIECES), dtype=torch.uint8, device="cuda")
    workloads = {name: capture_products(*shape) for name, shape in PRODUCTS.items()}
    print(torch.cuda.get_device_name())
    print("SMs  GB/s alone" + "".join(f" | {name}: GB/s, slowdown, ms lost per GB" for name in workloads))
    for budget in BUDGETS:
        with tensorferry.Agent(sm_budget=budget, paths="local") as agent:
            transfer = make_transfer(agent, pools)
            alone = PIECE * PIECES / statistics.median(transfer.post().wait().duration for _ in range(9)) / 1e9
            line = f"{budget or 'all':>3} {alone:11.0f}"
            for products in workloads.values():
                undisturbed, _ = run_beside(products, None)
                seconds, copied = run_beside(products, transfer)
                lost = seconds - undisturbed
                line += f" | {copied / seconds:13.0f} {lost / undisturbed:9.0%} {lost * 1e3 / copied:15.2f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
