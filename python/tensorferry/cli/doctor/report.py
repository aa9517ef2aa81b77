"""What the doctor found, as text or JSON."""

from __future__ import annotations

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass
class Finding:
    subject: str
    status: Status
    detail: str
    advice: str = ""

    @property
    def works(self) -> bool:
        return self.status in ("ok", "warning")


@dataclass
class Rate:
    local: str
    remote: str
    path: str
    transport: str
    operation: str
    piece_bytes: int
    gb_per_s: float


@dataclass
class Report:
    machine: list[Finding] = field(default_factory=list)
    paths: list[Finding] = field(default_factory=list)
    rates: list[Rate] = field(default_factory=list)
    round_trip_us: float | None = None
    failures: list[str] = field(default_factory=list)

    def require(self, names: Iterable[str]) -> None:
        for path in self.paths:
            if path.subject in names and not path.works:
                self.failures.append(f"{path.subject} is required, but {path.detail}. {path.advice}".strip())

    def as_json(self) -> str:
        return json.dumps({"ok": not self.failures, **asdict(self)}, indent=2)

    def as_text(self) -> str:
        sections = {
            "Machine": [line for finding in self.machine for line in _lines(finding)],
            "Paths": [line for finding in self.paths for line in _lines(finding)],
            "Rates": [_rate_line(rate) for rate in self.rates],
        }
        if self.round_trip_us is not None:
            sections["Rates"].append(f"  A read of 8 bytes takes {self.round_trip_us:.0f} us")
        return "\n\n".join("\n".join([title, *lines]) for title, lines in sections.items() if lines)


def printable(text: str) -> str:
    """Reasons may come from another host, and must not steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def _lines(finding: Finding) -> list[str]:
    start = f"  {finding.status:<8} {finding.subject:<14} "
    indent = " " * 26
    # Only a terminal gets wrapped lines, so that a log can be searched.
    width = max(shutil.get_terminal_size().columns, 60) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, start, indent, break_long_words=False, break_on_hyphens=False)
    lines = wrapper.wrap(printable(finding.detail))
    wrapper.initial_indent, wrapper.subsequent_indent = indent + "-> ", indent + "   "
    return lines + wrapper.wrap(finding.advice)


def _rate_line(rate: Rate) -> str:
    route = f"{rate.local} {'<-' if rate.operation == 'read' else '->'} {rate.remote}"
    pieces = f"in pieces of {rate.piece_bytes // 1024:>4} KiB"
    return f"  {rate.operation:<5} {route} {pieces} {rate.gb_per_s:8.2f} GB/s  {rate.path} {rate.transport}".rstrip()


def size_text(length: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB")):
        if length >= unit:
            return f"{round(length / unit, 1):g} {name}"
    return f"{length // 1024} KiB"
