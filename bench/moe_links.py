"""Times a dispatch and a combine on each kind of link, with all ranks on one GPU.

Copy engines stand in for the NIC of a network link. Its doorbell, its thread and the kernels are the real ones.

    cmake --build build/check --target copy_engine_nic
    python bench/moe_links.py build/check/copy_engine_nic/libtensorferry_ucx.so
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = ((2, 1), (2, 128), (4, 128), (8, 128))
LINKS = ("mapped", "network", "proxy")


def measure(link: str) -> None:
    from tensorferry.testing.moe import gpu_timing
    from tensorferry.testing.moe.scenario import Model, Scenario

    for ranks, tokens in SIZES:
        scenario = Scenario("", ranks=ranks, tokens=tokens, calls="streams", link=link)
        timing = gpu_timing.measure(Model(hidden=7168, top_k=8, experts=256, sm_budget=0), scenario)
        print(f"{link:8} {ranks} ranks x {tokens:3} tokens  {timing.pair * 1e6:7.1f} us", flush=True)


def link_package(folder: Path, plugin: Path) -> None:
    """The library loads the plugin that lies beside it, so this makes a package in which ours does."""
    found = importlib.util.find_spec("tensorferry")
    assert found is not None and found.origin is not None
    folder.mkdir()
    for entry in Path(found.origin).parent.iterdir():
        (folder / entry.name).symlink_to(entry)
    (folder / plugin.name).unlink(missing_ok=True)
    (folder / plugin.name).symlink_to(plugin.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plugin", type=Path)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--in-this-process", choices=LINKS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_this_process:
        return measure(options.in_this_process)
    with tempfile.TemporaryDirectory() as folder:
        link_package(Path(folder, "tensorferry"), options.plugin)
        for link in options.links:
            variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "TENSORFERRY_LOG": "error", "PYTHONPATH": folder}
            variables["TENSORFERRY_PATHS"] = "ucx" if link == "network" else "local,shm,tcp"
            command = [sys.executable, __file__, options.plugin, "--in-this-process", link]
            subprocess.run(command, env=os.environ | variables, check=True)


if __name__ == "__main__":
    main()
