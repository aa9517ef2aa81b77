"""Exchange MoE tokens while ranks join, one is killed and another takes its place, and check every bit."""

from __future__ import annotations

import argparse

from tensorferry import moe
from tensorferry.testing.moe import failover
from tensorferry.testing.moe.devices import choose_device
from tensorferry.testing.moe.group import Group
from tensorferry.testing.moe.plan import capacity_of, describe, run_plan
from tensorferry.testing.moe.workload import Workload

PLAN = ([0, 1], [0, 1, 2, 3], [0, 1, -2, 3], [0, 1, 2, 3], [0, 3])
TIMEOUT = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), type=str.lower, help="default: cuda if there is a GPU")


def execute(options: argparse.Namespace) -> None:
    device, place = choose_device(options.device)
    shape = moe.Shape(ranks=capacity_of(PLAN), experts_per_rank=8, hidden=2048, top_k=4, max_tokens=32)
    print(f"Exchange  {shape.max_tokens} tokens a rank, hidden {shape.hidden}, top-{shape.top_k}, FP8 out, BF16 back")
    print(f"Ranks     a process each, on {place}; one that is silent for {TIMEOUT} s is masked", flush=True)
    with Group(Workload(shape, "fp8"), device, timeout=TIMEOUT, log="error") as group:
        for number, phase in enumerate(run_plan(PLAN, group)):
            print(f"Phase {number}   {describe(phase)}", flush=True)
    print("Check     every row and every sum was right, and no survivor made its buffers or graphs again")
    print(f"Replicas  a new group has each of {failover.EXPERTS} experts on two of its {failover.SHAPE.ranks} ranks")
    for label, event in failover.run_failover(device):
        print(f"{label:<10}{event}", flush=True)
    if device.name == "cuda":
        print("          The processes time-share one GPU, so these steps are slow; see `tensorferry bench moe`")
