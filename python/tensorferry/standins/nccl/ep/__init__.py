"""TensorFerry in place of NCCL-EP 0.2. The rest of the namespace `nccl` stays nccl4py's."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import TYPE_CHECKING

from nccl.ep import _library
from nccl.ep.allocator import AllocConfig, AllocFn, FreeFn
from nccl.ep.enums import (
    Algorithm,
    CombineQuantizationRecipe,
    DispatchQuantizationRecipe,
    ExpertIdKind,
    Layout,
    OverflowPolicy,
    PassDir,
    ZeroCopyMode,
)
from nccl.ep.group import Group, GroupConfig
from nccl.ep.handle import (
    CombineConfig,
    CombineInputs,
    CombineOutputs,
    DispatchConfig,
    DispatchInputs,
    DispatchOutputs,
    Handle,
    HandleConfig,
    LayoutInfo,
)
from nccl.ep.tensor import Tensor

if TYPE_CHECKING:
    from packaging.version import Version

__all__ = [
    "Algorithm",
    "AllocConfig",
    "AllocFn",
    "CombineConfig",
    "CombineInputs",
    "CombineOutputs",
    "CombineQuantizationRecipe",
    "DispatchConfig",
    "DispatchInputs",
    "DispatchOutputs",
    "DispatchQuantizationRecipe",
    "ExpertIdKind",
    "FreeFn",
    "Group",
    "GroupConfig",
    "Handle",
    "HandleConfig",
    "Layout",
    "LayoutInfo",
    "OverflowPolicy",
    "PassDir",
    "Tensor",
    "ZeroCopyMode",
    "get_lib_path",
    "get_lib_version",
]


def get_lib_version() -> Version:
    from packaging.version import Version  # Whoever compares versions has it, and TensorFerry does not require it.

    code = ctypes.c_int()
    _library.call("ncclEpGetVersion", ctypes.byref(code))
    return Version(f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}")


def get_lib_path() -> Path | None:
    return _library.path()
