"""The helper with which NIXL chooses among its builds. TensorFerry has one build, so it only informs."""

from __future__ import annotations

import importlib


def detect_cuda_major() -> int | None:
    """The major version of the CUDA that PyTorch was built for, or None without one."""
    try:
        version = importlib.import_module("torch.version").cuda
    except ImportError:
        return None
    return int(version.partition(".")[0]) if version else None
