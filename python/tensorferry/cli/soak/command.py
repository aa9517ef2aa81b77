"""Kill, freeze and restart peers at random under load, and check every byte."""

from __future__ import annotations

import argparse
import dataclasses
import json

from tensorferry.cli import arguments
from tensorferry.cli.failure import CommandFailed

_PATHS = ("cuda_ipc", "shm", "ucx", "tcp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kills", type=arguments.count(1, 1_000_000), default=200, help="peers to kill (default: %(default)s)")
    add("--peers", type=arguments.count(1, 64), default=3, help="peers alive at a time (default: %(default)s)")
    add("--path", choices=_PATHS, type=str.lower, default="shm", help="the only path allowed (default: %(default)s)")
    add(
        "--memory",
        dest="kind",
        choices=("dram", "shared", "vram"),
        type=str.lower,
        help="default: vram for cuda_ipc, else dram",
    )
    add(
        "--seed",
        type=arguments.count(0, 1 << 62),
        default=0,
        help="of the kills and the transfers (default: %(default)s)",
    )
    add("--json", type=arguments.output_file, metavar="FILE", help="write the figures to a file")


def execute(options: argparse.Namespace) -> None:
    from tensorferry.cli.bench.report import progress_bar  # These are slow to import.
    from tensorferry.cli.soak.survivor import Survivor

    kind = options.kind or ("vram" if options.path == "cuda_ipc" else "dram")
    if options.path == "cuda_ipc" and kind != "vram":
        raise CommandFailed(f"cuda_ipc carries vram, not {kind}")
    with Survivor(options.path, kind, options.peers, options.seed) as survivor, progress_bar(options.kills) as advance:
        figures = survivor.endure(options.kills, lambda: advance(f"{kind} over {options.path}", 1))
    print(figures)
    if options.json:
        options.json.write_text(json.dumps(dataclasses.asdict(figures), indent=2) + "\n")
    if leak := figures.leak():
        raise CommandFailed(leak)
