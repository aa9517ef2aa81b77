"""Checks that includes point one way, that no transport knows another, and what code outside src/ may include."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include its own headers and those of a lower rank. The public headers are the lowest of all.
LAYERS = (
    "tensorferry",
    "base",
    "platform",
    "net memory",
    "rpc storage",
    "transports",
    "rdma",
    "transports/* discovery",
    "agent",
    "device_link moe weights",
    "diagnostics",
)
RANKS = {folder: rank for rank, layer in enumerate(LAYERS) for folder in layer.split()}
# What the folders outside src/ may include, besides the public headers. waiting.h lets Ctrl-C end a MoE wait, and
# private_calls.h has the MoE calls that only the Python package needs.
BINDINGS_MAY_USE = (
    "python/bindings/",
    "src/base/",
    "src/diagnostics/diagnostics.h",
    "src/moe/private_calls.h",
    "src/moe/waiting.h",
)
NIXL_BINDINGS_MAY_USE = (*BINDINGS_MAY_USE, "compat/include/", "compat/src/embedding.h")
PLUGINS_MAY_USE = (
    "plugins/{plugin}/",
    "plugins/common/",
    "src/base/",
    "src/rdma/plugin.h",
    "src/transports/{plugin}/plugin.h",
)
INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])([^">]+)', re.MULTILINE)


def layer_of(header: str) -> str:
    folders = header.split("/")
    return "/".join(folders[:2]) if folders[0] == "transports" and len(folders) > 2 else folders[0]


def rank_of(layer: str) -> int | None:
    return RANKS.get(layer, RANKS.get(layer.split("/")[0] + "/*"))


def objection_in_library(file: str, bracket: str, header: str) -> str | None:
    own, theirs = layer_of(file), layer_of(header)
    if header.startswith(("cuda", "platform/cuda/")) and not file.startswith("platform/cuda/"):
        return "only platform/cuda may know CUDA"
    if bracket == "<":
        return "public headers use the standard library alone" if own == "tensorferry" and "." in header else None
    if file.startswith("tensorferry/device/") and "/" not in header:
        return None  # By a relative name, since NIXL's users do not have our folder on their include path.
    own_rank, their_rank = rank_of(own), rank_of(theirs)
    if own_rank is None or their_rank is None:
        return "each folder needs a rank in this script"
    return None if own == theirs or their_rank < own_rank else f"{theirs} is not below {own}"


def objection_in_compat(file: str, bracket: str, header: str) -> str | None:
    if file == "include/nixl_device.cuh" and header.endswith("/device/link.cuh"):
        return None
    if file.startswith("include/"):
        is_allowed = header.startswith("nixl") if bracket == '"' else "." not in header
        return None if is_allowed else "NIXL's headers use each other and the standard library alone"
    return (
        "compat uses the public API alone"
        if "/" in header and not header.startswith(("tensorferry/", "sys/"))
        else None
    )


def objection_outside(root: Path, file: str, header: str) -> str | None:
    """Finds the header as the compiler would, so that neither "../" nor angle brackets get around the rule."""
    if file.startswith("plugins/"):
        allowed = tuple(name.format(plugin=file.split("/")[1]) for name in PLUGINS_MAY_USE)
    else:
        allowed = NIXL_BINDINGS_MAY_USE if file.startswith("python/bindings/nixl") else BINDINGS_MAY_USE
    places = [
        root / folder / header for folder in (Path(file).parent, "src", "plugins", "compat/include", "compat/src")
    ]
    found = next((os.path.relpath(place, root) for place in places if place.is_file()), None)
    if found is None or found.startswith(("include/", *allowed)):
        return None
    return f"it may use only the public headers and {', '.join(allowed)}"


def objection(root: Path, file: str, bracket: str, header: str) -> str | None:
    top, _, within = file.partition("/")
    if top in ("plugins", "python"):
        return objection_outside(root, file, header)
    return (objection_in_compat if top == "compat" else objection_in_library)(within, bracket, header)


def violations(root: Path) -> Iterator[str]:
    for top in ("include", "src", "compat", "plugins", "python/bindings"):
        for file in sorted(each for each in (root / top).rglob("*") if each.suffix in (".h", ".cpp", ".cu", ".cuh")):
            for bracket, header in INCLUDE.findall(file.read_text()):
                if reason := objection(root, file.relative_to(root).as_posix(), bracket, header):
                    yield f"{file.relative_to(root)} includes {header}: {reason}"


if __name__ == "__main__":
    checkout = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent
    sys.exit("\n".join(violations(checkout)) or 0)
