"""What a soak reports."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tensorferry.testing.pool import MIB

# Staging blocks and allocators fill up as the load happens to peak.
_SLACK_MIB, _SLACK_DESCRIPTORS = 96, 8


def _thread_names() -> dict[str, int]:
    names = []
    for file in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            names.append(file.read_text().strip())
    return dict(Counter(names))


@dataclass
class Usage:
    resident_mib: float = field(
        default_factory=lambda: int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MIB
    )
    descriptors: int = field(default_factory=lambda: len(os.listdir("/proc/self/fd")))
    threads: int = field(default_factory=lambda: len(os.listdir("/proc/self/task")))
    threads_by_name: dict[str, int] = field(default_factory=_thread_names)

    def peak_with(self, other: Usage) -> Usage:
        return Usage(
            max(self.resident_mib, other.resident_mib),
            max(self.descriptors, other.descriptors),
            max(self.threads, other.threads),
            dict(Counter(self.threads_by_name) | Counter(other.threads_by_name)),
        )


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


@dataclass
class Figures:
    seed: int
    seconds: float
    faults: dict[str, int]
    kills: int
    freezes: int  # Those before a kill included.
    checked_transfers: int
    checked_by_path: dict[str, int]
    checked_notifications: int
    failed_transfers: dict[str, int]  # By error code.
    falls: int  # Transfers that fell back to a slower path. The name is a key of the JSON output.
    refused_calls: int  # Registrations and new agents, during a shortage.
    median_report_ms: float
    slowest_report_ms: float
    early: Usage  # The most seen in the first quarter.
    late: Usage

    def __str__(self) -> str:
        early, late = self.early, self.late
        return (
            f"{sum(self.faults.values())} faults in {self.seconds:.0f} s, seed {self.seed}: {_listed(self.faults)}\n"
            f"{self.checked_transfers} transfers checked, no wrong byte: {_listed(self.checked_by_path)}\n"
            f"{self.checked_notifications} notifications came once and in order\n"
            f"transfers that a fault made fail: {_listed(self.failed_transfers)}; take a slower path: {self.falls}\n"
            f"a death was reported after {self.median_report_ms:.1f} ms in the median, "
            f"{self.slowest_report_ms:.1f} at most\n"
            "from the first quarter's peak to the end: "
            f"{early.resident_mib:.0f} to {late.resident_mib:.0f} MiB resident, "
            f"{early.descriptors} to {late.descriptors} descriptors, {early.threads} to {late.threads} threads"
        )

    def leak(self) -> str | None:
        if self.late.resident_mib > self.early.resident_mib + _SLACK_MIB:
            return "the resident memory has grown"
        if self.late.descriptors > self.early.descriptors + _SLACK_DESCRIPTORS:
            return "the open descriptors have grown"
        if self.late.threads > self.early.threads:
            added = Counter(self.late.threads_by_name) - Counter(self.early.threads_by_name)
            return f"the threads have grown, by {_listed(added)}"
        return None
