"""Shows the benchmark's progress and figures."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import tensorferry
from tensorferry.cli.bench.sweep import OPERATIONS, OURS, Case, Rate, RoundTrip

_JSON_VERSION = 1


def describe_machine(gpu: str | None) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "tensorferry": tensorferry.__version__,
        "cpu": model[1] if model else os.uname().machine,
        "cores": len(os.sched_getaffinity(0)),
        "gpu": gpu,
    }


def describe_setup(gpu: str | None, options: argparse.Namespace) -> dict[str, Any]:
    return {
        **describe_machine(gpu),
        "nixl": _installed_version("nixl") if options.against else None,
        "sm_budget": (options.sm_budget or os.environ.get("TENSORFERRY_SM_BUDGET") or "default") if gpu else None,
        "seconds": options.seconds,
    }


def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


@contextlib.contextmanager
def progress_bar(total: int) -> Iterator[Callable[[str, int], None]]:
    console = Console(stderr=True)
    # No refresh thread: it would take a core from the measurement.
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=total)

        def advance(label: str, steps: int) -> None:
            progress.update(task, description=label, advance=steps, refresh=True)
            if steps == 0 and not console.is_terminal:
                console.print(f"{progress.tasks[0].percentage:3.0f}% {label}", highlight=False)

        yield advance


def _size_text(size: int) -> str:
    unit, name = next(each for each in ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")) if size % each[0] == 0)
    return f"{size // unit} {name}"


def _number_text(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def print_setup(setup: Mapping[str, Any]) -> None:
    print_table(", ".join(f"{key}: {value}" for key, value in setup.items() if value is not None))


def print_table(table: Table | str) -> None:
    Console(highlight=False, markup=False).print(table)


def rate_table(title: str, medians: Mapping[tuple[str, int, str], float]) -> Table:
    """The medians are by library, piece size and operation."""
    table = Table(title=f"\n{title}: median GB/s, read / write", box=box.SIMPLE_HEAD, show_edge=False, min_width=50)
    table.add_column("piece")
    libraries = dict.fromkeys(library for library, _, _ in medians)
    for library in libraries:
        table.add_column(library, justify="right", style="bold" if library == OURS else "")
    texts = {key: _number_text(median) for key, median in medians.items()}
    for size in sorted({size for _, size, _ in medians}):
        cells = (" / ".join(texts.get((library, size, each), "-") for each in OPERATIONS) for library in libraries)
        table.add_row(_size_text(size), *cells)
    return table


def _flatten(figure: Rate | RoundTrip) -> dict[str, Any]:
    fields = dataclasses.asdict(figure)
    return {**fields.pop("case"), **fields}


@dataclasses.dataclass
class Results:
    setup: dict[str, Any]
    rates: list[Rate] = dataclasses.field(default_factory=list)
    round_trips: list[RoundTrip] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    def add(self, figure: Rate | RoundTrip) -> None:
        if isinstance(figure, Rate):
            self.rates.append(figure)
        else:
            self.round_trips.append(figure)

    def _by_panel(self) -> dict[str, dict[Case, list[Rate]]]:
        panels: dict[str, dict[Case, list[Rate]]] = {}
        for rate in self.rates:
            panels.setdefault(f"{rate.case.memory} over {rate.case.path}", {}).setdefault(rate.case, []).append(rate)
        return panels

    def print_tables(self) -> None:
        print_setup(self.setup)
        for title, cases in self._by_panel().items():
            print_table(self._table(title, cases))

    def _table(self, title: str, cases: dict[Case, list[Rate]]) -> Table:
        rates = [rate for each in cases.values() for rate in each]
        copies = {rate.operation: _number_text(rate.plain_copy) for rate in reversed(rates)}
        table = rate_table(
            title, {(rate.case.library, rate.piece_bytes, rate.operation): rate.median for rate in rates}
        )
        table.add_row("contiguous copy", " / ".join(copies.get(each, "-") for each in OPERATIONS), style="dim")
        trips = {trip.case: f"{_number_text(trip.median)} us" for trip in self.round_trips}
        if trips.keys() & cases.keys():
            table.add_row("8 B round trip", *(trips.get(case, "-") for case in cases))
        return table

    def write_json(self, path: Path) -> None:
        document = {
            "version": _JSON_VERSION,
            "setup": self.setup,
            "rates_gb_per_s": [_flatten(rate) for rate in self.rates],
            "round_trips_us": [_flatten(trip) for trip in self.round_trips],
            "failures": self.failures,
        }
        path.write_text(json.dumps(document, indent=1) + "\n")

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        panels = self._by_panel()
        columns = min(len(panels), 3)
        rows = -(-len(panels) // columns)
        figure = Figure(figsize=(5 * columns, 3.8 * rows), layout="constrained")
        for number, (title, cases) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            for colour, (case, rates) in enumerate(cases.items()):
                for operation, line in zip(OPERATIONS, ("o-", "s--"), strict=True):
                    chosen = [rate for rate in rates if rate.operation == operation]
                    points = [rate.piece_bytes for rate in chosen], [rate.median for rate in chosen]
                    axes.loglog(*points, line, color=f"C{colour}", label=f"{case.library} {operation}")
            sizes = sorted({rate.piece_bytes for rates in cases.values() for rate in rates})
            axes.set_xticks(sizes, [_size_text(size) for size in sizes])
            axes.set_xticks([], minor=True)
            axes.set(title=title, xlabel="piece size", ylabel="GB/s")
            axes.grid(alpha=0.3, which="both")
            axes.legend(fontsize="small")
        figure.savefig(path)
