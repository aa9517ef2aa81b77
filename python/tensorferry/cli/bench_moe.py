"""Time MoE dispatch and combine, or run and check an elastic plan."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorferry
from tensorferry import moe
from tensorferry.cli import arguments
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import flashinfer_timing, launched, plan
from tensorferry.testing.moe.devices import Cpu, choose_device
from tensorferry.testing.moe.group import Group
from tensorferry.testing.moe.scenario import Model, Scenario, Timing
from tensorferry.testing.moe.workload import Workload

_JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), type=str.lower, help="default: cuda if there is a GPU")
    add("--hidden", type=int, default=7168, help="channels of a token (default: %(default)s)")
    add("--top-k", type=int, default=8, help="experts of a token (default: %(default)s)")
    add("--experts", type=int, default=256, help="experts in all, without a plan (default: %(default)s)")
    add("--sm-budget", type=int, default=0, help="the most SMs for a rank (default: all)")
    add("--only", action="append", metavar="TEXT", help="time the rows with this text in their name; may be repeated")
    add(
        "--against",
        choices=["flashinfer"],
        type=str.lower,
        help="add FlashInfer's one-sided all-to-all to the rows named RANKS x TOKENS; needs a GPU, nvcc and "
        f"{flashinfer_timing.PACKAGE} {flashinfer_timing.VERSION}",
    )
    add("--json", type=arguments.output_file, metavar="FILE", help="write all figures to a file")
    add = parser.add_argument_group("a process for each rank").add_argument
    add("--torchrun", action="store_true", help="be one rank of the group that torchrun has started on any hosts")
    add("--plan", type=Path, metavar="FILE", help="a JSON list of phases, each a list of ranks; -N kills rank N")
    add("--tokens", type=int, default=128, help="tokens of a rank (default: %(default)s)")
    add("--experts-per-rank", type=int, default=2, help="with a plan (default: %(default)s)")
    add("--link", choices=("mapped", "network", "proxy"), type=str.lower, help="default: the first that works")
    add("--timeout", type=arguments.seconds, default=10.0, help="until a rank is masked (default: %(default)s s)")


def _run_plan(options: argparse.Namespace, phases: plan.Plan, device: type[Cpu]) -> list[Any]:
    shape = moe.Shape(
        ranks=plan.capacity_of(phases),
        experts_per_rank=options.experts_per_rank,
        hidden=options.hidden,
        top_k=options.top_k,
        max_tokens=options.tokens,
    )
    workload = Workload(shape, "bf16" if shape.hidden % 128 else "fp8")
    results = []
    with Group(workload, device, timeout=options.timeout, link=options.link, sm_budget=options.sm_budget) as group:
        for number, phase in enumerate(plan.run_plan(phases, group)):
            print(f"Phase {number}: {plan.describe(phase)}", flush=True)
            results.append(phase)
    return results


def _run_launched(options: argparse.Namespace, model: Model, device: type[Cpu]) -> list[Any]:
    own = launched.LaunchedRank(device, {name: getattr(options, name) for name in ("timeout", "link", "sm_budget")})
    results = []
    for tokens in sorted({1, options.tokens}):
        results.append(timing := own.measure(model, tokens))
        links = ", ".join(f"{count} {kind}" for kind, count in sorted(timing.links.items()))
        if own.rank == 0:
            print(f"{timing.name}: {timing.pair * 1e6:.1f} µs for a dispatch and a combine; links: {links or 'none'}")
    return results


def _print_row(name: str, *cells: str) -> None:
    print(f"{name:<44}" + "".join(f"{cell:>11}" for cell in cells), flush=True)


def _print_timing(timing: Timing) -> None:
    figures = [
        (timing.pair, 1e-6),
        (timing.dispatch, 1e-6),
        (timing.combine, 1e-6),
        (timing.buffer_bytes, 1 << 20),
        (timing.dispatch_link_bytes, 1e6),
        (timing.combine_link_bytes, 1e6),
    ]
    if timing.flashinfer:
        figures.append((timing.flashinfer.pair, 1e-6))
    _print_row(timing.name, *("" if figure is None else f"{figure / unit:.1f}" for figure, unit in figures))


def _choose_scenarios(scenarios: Sequence[Scenario], options: argparse.Namespace) -> list[Scenario]:
    texts = [text.lower() for text in options.only or [""]]
    for text in texts:
        if not any(text in each.name.lower() for each in scenarios):
            raise RunFailed(f"--only {text!r} matches none of: {'; '.join(each.name for each in scenarios)}", 2)
    chosen = [each for each in scenarios if any(text in each.name.lower() for text in texts)]
    if options.against and not any(each.partitioned for each in chosen):
        raise RunFailed("--only leaves no row that FlashInfer can run: those are named RANKS x TOKENS", 2)
    return chosen


def _run_scenarios(
    options: argparse.Namespace, model: Model, device: type[Cpu], installation: flashinfer_timing.Installation | None
) -> list[Any]:
    timing = importlib.import_module(f"tensorferry.testing.moe.{'cpu' if device is Cpu else 'gpu'}_timing")
    scenarios = _choose_scenarios(timing.SCENARIOS, options)
    for scenario in scenarios:
        scenario.shape(model)  # Refused now, not after the first figures.
    rival = flashinfer_timing.FlashInfer(installation) if installation else None
    if rival:
        print(f"FlashInfer {flashinfer_timing.VERSION} is zero-copy where the row is, and always combines in BF16")
    _print_row("", "Both", "Dispatch", "Combine", "Buffer", "Link out", "Link back", *(["FlashInfer"] if rival else []))
    _print_row("", "µs", "µs", "µs", "MiB", "MB", "MB", *(["both, µs"] if rival else []))
    results: list[Timing] = []
    for scenario in scenarios:
        if scenario.calls == "gloo" and importlib.util.find_spec("torch") is None:
            _print_row(scenario.name, "needs PyTorch")
            continue
        result = timing.measure(model, scenario)
        if rival and scenario.partitioned:
            result = dataclasses.replace(result, flashinfer=rival.measure(model, scenario))
        _print_timing(result)
        results.append(result)
    return results


def execute(options: argparse.Namespace) -> None:
    if options.plan and (options.only or options.against):
        raise RunFailed("--only and --against do not go with --plan", 2)
    if options.torchrun and (options.plan or options.only or options.against):
        raise RunFailed("--plan, --only and --against do not go with --torchrun", 2)
    if options.torchrun:
        launched.require_launcher()
    if options.against and options.device == "cpu":
        raise RunFailed("--against flashinfer needs a GPU, not --device cpu", 2)
    phases = plan.read_plan(options.plan) if options.plan else None
    model = Model(options.hidden, options.top_k, options.experts, options.sm_budget)
    installation = flashinfer_timing.find_installation(model) if options.against else None
    # CUDA reads these when it starts, in choose_device.
    if phases is None:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Or the ranks' streams share queues.
    if options.against:
        # Whatever the environment says: a rank that is held up, by a shared queue or by the loading of a kernel, makes
        # FlashInfer's other ranks time out, and that loses the CUDA context.
        os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32", CUDA_MODULE_LOADING="EAGER")
    device, place = choose_device("cuda" if options.against else options.device)
    reports = not options.torchrun or os.environ["RANK"] == "0"
    if reports:
        print(f"Hidden {options.hidden}, top-{options.top_k}, on {place}", flush=True)
    if options.torchrun:
        results = _run_launched(options, model, device)
    else:
        results = _run_plan(options, phases, device) if phases else _run_scenarios(options, model, device, installation)
    if options.json and reports:
        setup = {name: getattr(options, name) for name in ("hidden", "top_k", "sm_budget")}
        setup |= {"tensorferry": tensorferry.__version__, "device": place, "cores": len(os.sched_getaffinity(0))}
        if options.against:
            setup["flashinfer"] = flashinfer_timing.VERSION
        figures = {"phases" if phases else "timings": [dataclasses.asdict(result) for result in results]}
        options.json.write_text(json.dumps({"version": _JSON_VERSION, "setup": setup, **figures}, indent=1) + "\n")
