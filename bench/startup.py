"""Times an import and a first agent in a fresh process, for TensorFerry, its stand-in and an installed NIXL."""

from __future__ import annotations

import importlib.util
import os
import statistics
import subprocess
import sys

from tensorferry.cli.run import SEARCH_PATH

NATIVE = "import tensorferry; agent = tensorferry.Agent('first')"
AS_NIXL = "import nixl; agent = nixl.nixl_agent('first')"
ENVIRONMENT = {"TENSORFERRY_BIND": "127.0.0.1", "UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}


def milliseconds(statement: str, first_on_path: tuple[str, ...]) -> float:
    timed = f"import os, time; start = time.perf_counter(); {statement}; "
    timed += "print(time.perf_counter() - start, flush=True); os._exit(0)"
    path = os.pathsep.join(filter(None, (*first_on_path, os.environ.get("PYTHONPATH"))))
    output = subprocess.check_output([sys.executable, "-c", timed], env=os.environ | ENVIRONMENT | {"PYTHONPATH": path})
    return float(output.split()[-1]) * 1e3


if __name__ == "__main__":
    cases = {
        "tensorferry": (NATIVE, ()),
        "the nixl stand-in": (AS_NIXL, tuple(SEARCH_PATH)),
        "NumPy alone": ("import numpy", ()),
    }
    if importlib.util.find_spec("nixl"):
        cases["NIXL"] = (AS_NIXL, ())
    rounds = [[milliseconds(*case) for case in cases.values()] for _ in range(11)]
    for name, times in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.0f} ms")
