"""Times FlashInfer's one-sided all-to-all on the inputs and the streams that TensorFerry gets.

The package is never imported. Its wheel holds the kernels' source, which is compiled with flashinfer_harness.cu.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import reference
from tensorferry.testing.moe.partitions import partitions
from tensorferry.testing.moe.scenario import Model, RivalTiming, Scenario

PACKAGE = "flashinfer-python"
#: The harness fills FlashInfer's internal structures, which any other version may change.
VERSION = "0.7.8"
_MODEL = (7168, 8, 256)  # Hidden, top-k and experts, as in the harness.
_HARNESS = Path(__file__).with_name("flashinfer_harness.cu")

# Paths are relative to the package's data folder.
_INTERNAL = "csrc/nv_internal"
_KERNELS = f"{_INTERNAL}/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"
_HELPERS = tuple(f"{_INTERNAL}/cpp/common/{name}.cpp" for name in ("tllmException", "logger", "stringUtils"))
_INCLUDES = ("include", _INTERNAL, f"{_INTERNAL}/include")
_FLAGS = (
    *("-std=c++17", "-O3", "-use_fast_math", "--expt-relaxed-constexpr", "-static-global-template-stub=false"),
    *("-DNDEBUG", "-DENABLE_BF16"),
    *(f"-DFLASHINFER_ENABLE_{name}" for name in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2", "FP8_E8M0", "FP4_E2M1")),
    *("-shared", "-Xcompiler", "-fPIC", "-Xlinker", "--no-undefined"),
)
# A pattern, its replacement and how often it occurs. These only shorten the build: no kernel's body or grid changes.
_REST_OF_CASE = r": +\\\n.*?\n    \} +\\\n"
_EDITS = (
    # This header would bring in CUTLASS, for one small function.
    (r'kernels/quantization\.cuh"', 'common/cudaUtils.h"\nusing tensorrt_llm::common::ceilDiv;', 1),
    # Template instances that are never launched: other top-k than 8, FP16, rank masks and load statistics.
    (r"    case (?:22|18|16|14|12|10|6|4|3|2|1)" + _REST_OF_CASE, "", 11),
    (r"    case tensorrt_llm::DataType::kHALF" + _REST_OF_CASE, "", 1),
    (r"SWITCH_BOOL(?=\(params\.enable_(?:rank_mask|eplb),)", "ONLY_FALSE", 7),
    (r"\A", "#define ONLY_FALSE(flag, NAME, ...) { constexpr bool NAME = false; __VA_ARGS__ }\n", 1),
)


class _Case(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("ranks", "tokens", "sms", "fp8", "zero_copy"))


class Installation(NamedTuple):
    data: Path
    nvcc: str


def find_installation(model: Model) -> Installation:
    """Says what is missing without starting CUDA."""
    if (model.hidden, model.top_k, model.experts) != _MODEL:
        raise RunFailed("--against flashinfer needs --hidden {} --top-k {} --experts {}".format(*_MODEL), 2)
    advice = f"pip install {PACKAGE}=={VERSION}, or TensorFerry's extra [bench-moe]"
    try:
        package = importlib.metadata.distribution(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        raise RunFailed(f"--against flashinfer needs the package {PACKAGE}: {advice}") from None
    if package.version.partition("+")[0] != VERSION:
        raise RunFailed(f"--against flashinfer knows the internals of {VERSION}, not of {package.version}: {advice}")
    data = Path(str(package.locate_file("flashinfer/data")))
    if not (data / _KERNELS).is_file():
        raise RunFailed(f"--against flashinfer needs {data / _KERNELS}, which is in the wheel: {advice}")
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
    if nvcc is None:
        raise RunFailed(f"--against flashinfer needs nvcc, which is neither on the PATH nor in {toolkit}")
    return Installation(data, nvcc)


def _edited_kernels(data: Path) -> str:
    text = (data / _KERNELS).read_text(encoding="utf-8")
    for pattern, replacement, expected in _EDITS:
        text, found = re.subn(pattern, replacement, text, flags=re.DOTALL)
        if found != expected:
            raise RunFailed(f"{data / _KERNELS} is not the file that {PACKAGE} {VERSION} came with")
    return text


def _run_nvcc(installation: Installation, *arguments: str | Path) -> str:
    result = subprocess.run([installation.nvcc, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise RunFailed(f"{installation.nvcc} cannot compile FlashInfer's kernels:\n{result.stderr[-4000:].strip()}")
    return result.stdout


def build(installation: Installation, capability: tuple[int, int]) -> Path:
    """Gives the harness as a shared library, from the user's cache if it was built before."""
    if capability < (9, 0):
        raise RunFailed("--against flashinfer needs Hopper or a later GPU, for its dependent launches")
    data, kernels = installation.data, _edited_kernels(installation.data)
    flags = (*_FLAGS, "-gencode=arch=compute_{0}{1}a,code=sm_{0}{1}a".format(*capability))
    ingredients = (_HARNESS.read_bytes(), kernels, flags, _run_nvcc(installation, "--version"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorferry")
    library = cache / f"flashinfer-{VERSION}-{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:16]}.so"
    try:
        if library.exists():
            return library
        cache.mkdir(parents=True, exist_ok=True)
        # Built aside and then renamed, so that neither an interrupted run nor a concurrent one sees half a library.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            print(f"Compiling FlashInfer's kernels into {library}", file=sys.stderr, flush=True)
            Path(folder, "flashinfer_kernels.cu").write_text(kernels, encoding="utf-8")
            includes = (f"-I{each}" for each in (folder, *(data / name for name in _INCLUDES)))
            built = Path(folder, library.name)
            _run_nvcc(installation, *flags, *includes, _HARNESS, *(data / name for name in _HELPERS), "-o", built)
            built.replace(library)
    except OSError as error:
        raise RunFailed(f"cannot build in {cache}, which XDG_CACHE_HOME moves: {error}") from None
    return library


def _payloads(model: Model, scenario: Scenario, rank: int) -> list[reference.Array]:
    """FlashInfer's dispatch does not quantise, and takes 32-bit ids."""
    x, ids, weights = scenario.batch(model, rank)
    rows = [x]
    if scenario.format == "fp8":
        codes, scales = reference.quantize(x, "fp8")
        rows = [codes, scales.astype(np.float32)]
    return [np.ascontiguousarray(each) for each in (*rows, ids.astype(np.int32), weights)]


class FlashInfer:
    def __init__(self, installation: Installation) -> None:
        import torch

        self._time = ctypes.CDLL(str(build(installation, torch.cuda.get_device_capability()))).time_flashinfer
        self._time.restype = ctypes.c_char_p

    def measure(self, model: Model, scenario: Scenario) -> RivalTiming:
        """For a partitioned scenario: in FlashInfer's zero-copy form if that is one, and else in its copying form."""
        streams, sms = partitions(scenario.ranks)
        arrays = [each for rank in range(scenario.ranks) for each in _payloads(model, scenario, rank)]
        case = _Case(scenario.ranks, scenario.tokens, sms, scenario.format == "fp8", scenario.zero_copy)
        inputs = (ctypes.c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))
        seconds = (ctypes.c_double * 3)()
        if failure := self._time(ctypes.byref(case), (ctypes.c_void_p * len(streams))(*streams), inputs, seconds):
            raise RunFailed(f"FlashInfer failed in {scenario.name!r}: {failure.decode(errors='replace')}")
        return RivalTiming(*seconds)
