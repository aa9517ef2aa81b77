"""The back ends that an agent has created. Each stands for whichever of TensorFerry's paths suits a transfer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nixl._failures import failure
from nixl._types import DRAM_SEG, FILE_SEG, OBJ_SEG, VRAM_SEG, nixl_mem_t


class Plugin(NamedTuple):
    mem_types: tuple[nixl_mem_t, ...]
    defaults: Mapping[str, str]


_NO_QUEUE_CHOSEN = dict.fromkeys(("use_posix_aio", "use_uring", "use_aio"), "false")
_BATCHES = {"batch_pool_size": "16", "batch_limit": "128", "max_request_size": str(16 << 20)}

PLUGINS = {
    "UCX": Plugin((DRAM_SEG, VRAM_SEG), {"ucx_error_handling_mode": "peer", "num_workers": "1", "ucx_devices": ""}),
    "POSIX": Plugin((DRAM_SEG, FILE_SEG), {**_NO_QUEUE_CHOSEN, "kernel_queue_size": "256", "ios_pool_size": "65536"}),
    "GDS": Plugin((DRAM_SEG, VRAM_SEG, FILE_SEG), _BATCHES),
    "GDS_MT": Plugin((DRAM_SEG, VRAM_SEG, FILE_SEG), {}),
    "OBJ": Plugin((DRAM_SEG, VRAM_SEG, OBJ_SEG), {}),
}


def plugin(name: str) -> Plugin:
    if name not in PLUGINS:
        raise failure("NOT_FOUND", f"there is no back end {name!r}; the supported ones are {', '.join(PLUGINS)}")
    return PLUGINS[name]


class Backends:
    def __init__(self) -> None:
        self._created: dict[int, tuple[str, dict[str, str]]] = {}

    def require_new(self, name: str) -> None:
        plugin(name)
        if any(name == each for each, _ in self._created.values()):
            raise failure("INVALID_PARAM", f"the back end {name!r} exists already")

    def add(self, handle: int, name: str, params: dict[str, str]) -> int:
        self._created[handle] = name, params
        return handle

    def describe(self, handle: int) -> tuple[str, dict[str, str]]:
        if handle not in self._created:
            raise failure("INVALID_PARAM", "the back end handle is not this agent's")
        return self._created[handle]

    def serving(self, mem_type: nixl_mem_t, among: Sequence[int] = ()) -> int:
        """Any back end takes VRAM, which is staged where it must be. UCX comes first for memory."""
        wanted = DRAM_SEG if mem_type == VRAM_SEG else mem_type
        for handle in sorted(among or self._created, key=lambda each: self.describe(each)[0] != "UCX"):
            if wanted in PLUGINS[self.describe(handle)[0]].mem_types:
                return handle
        able = " or ".join(name for name, each in PLUGINS.items() if mem_type in each.mem_types)
        advice = f"call create_backend() for {able}" if able else "it is not supported"
        raise failure("NOT_FOUND", f"no back end serves {mem_type.name}; {advice}")
