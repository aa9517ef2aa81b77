"""The engine's variables: those that decide paths are honoured, and those that claim ports or publish are not."""

from __future__ import annotations

import os
from typing import Any

from tensorferry.cli.doctor.command import STORAGE_PATHS

# As keywords, they win over the variables, whose values the library still checks.
UNOBTRUSIVE: dict[str, Any] = {"port": 0, "listener_port": "off", "metrics_port": "off", "etcd": "", "log": "info"}


def value(setting: str) -> str:
    wanted = f"TENSORFERRY_{setting.upper()}"
    return next((text.strip() for name, text in os.environ.items() if name.upper() == wanted), "")


def is_on(setting: str) -> bool:
    return value(setting).lower() in ("1", "true", "yes", "on")


def named_paths() -> list[str]:
    """Empty if all are allowed."""
    return [name for name in value("paths").lower().replace(",", " ").split() if name != "all"]


def allows(path: str) -> bool:
    """A list that names no storage path allows them all."""
    rivals = [name for name in named_paths() if name in STORAGE_PATHS or path not in STORAGE_PATHS]
    return path in rivals or not rivals


def of_probes() -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if not name.startswith("NIXL_")}  # They export metrics.
    # Or cuFile leaves its log in the working folder.
    return {"CUFILE_LOGFILE_PATH": "/dev/stderr"} | kept | {"OPENBLAS_NUM_THREADS": "1"}
