"""Where the packages lie that stand in for nixl, nixl_ep, deep_ep and nccl.ep."""

from pathlib import Path

STANDINS = Path(__file__).resolve().parent / "standins"
# The second holds what importlib.metadata reads: vLLM checks NIXL's version there. The folders are .egg-info,
# because the build leaves every .dist-info out of the wheel.
SEARCH_PATH = (str(STANDINS), str(STANDINS / "distributions"))
