"""Kinds of argument that several commands take."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

_LONGEST_SECONDS = 600


def seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) <= _LONGEST_SECONDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to {_LONGEST_SECONDS}")
    return float(text)


def count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,19}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def output_file(text: str) -> Path:
    """Checked before the measuring, so that its results are not lost afterwards."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path
