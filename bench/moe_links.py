"""Times a dispatch and a combine on each kind of link, with all ranks on one GPU, and models groups on several hosts.

Run it by `scripts/gpu_check.sh RESULTS build network_links`, which lets CUDA's copies stand in for the NIC of a network
link. Its doorbell, its thread and the kernels are the real ones.
"""

from __future__ import annotations

import os
from dataclasses import replace

from tensorferry.testing.moe import gpu_timing
from tensorferry.testing.moe.scenario import Model, Scenario, link_bytes

MODEL = Model(hidden=7168, top_k=8, experts=256, sm_budget=0)
SIZES = ((2, 1), (2, 128), (4, 128))
PATHS = {"mapped": "local", "network": "ucx", "proxy": "local,shm,tcp"}

# Assumed, not measured.
RANKS_PER_HOST = 8
NIC_BYTES_PER_SECOND = 48e9  # The payload of 400 Gb/s, for each rank.
NVLINK_BYTES_PER_SECOND = 350e9


def time_pair(scenario: Scenario) -> float:
    os.environ["TENSORFERRY_PATHS"] = PATHS[scenario.link]
    return gpu_timing.measure(MODEL, scenario).pair


def print_model(fixed_seconds: float) -> None:
    """No part overlaps another. A rank moves about as many rows in any group, so 8 ranks give the kernels' time."""
    in_phases = Scenario("", ranks=8, calls="split", rows_stay=True)
    row_seconds = (time_pair(in_phases) - time_pair(replace(in_phases, tokens=1))) / in_phases.ranks
    print(f"A model for 128 tokens a rank: {fixed_seconds * 1e6:.0f} us fixed, {row_seconds * 1e6:.0f} us for rows")
    for ranks in (16, 32, 64):
        scenario = Scenario("", ranks=ranks)
        far_bytes = sum(link_bytes(MODEL, scenario, RANKS_PER_HOST))
        near_bytes = sum(link_bytes(MODEL, scenario)) - far_bytes
        seconds = fixed_seconds + row_seconds + far_bytes / NIC_BYTES_PER_SECOND + near_bytes / NVLINK_BYTES_PER_SECOND
        moved = f"{far_bytes / 1e6:4.1f} MB by NIC and {near_bytes / 1e6:.1f} by NVLink"
        print(f"{ranks} ranks: {seconds * 1e6:.0f} us, with {moved}")


def main() -> None:
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32", TENSORFERRY_LOG="error")
    seconds = {}
    for link in PATHS:
        for ranks, tokens in SIZES:
            pair = time_pair(Scenario("", ranks=ranks, tokens=tokens, calls="streams", link=link))
            seconds[link, ranks, tokens] = pair
            print(f"{link:8} {ranks} ranks x {tokens:3} tokens  {pair * 1e6:7.1f} us", flush=True)
    print_model(seconds["network", 2, 1])


if __name__ == "__main__":
    main()
