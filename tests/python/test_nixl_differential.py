"""The same calls on the stand-in and on the real NIXL give the same results, types and exceptions.

The stand-in binds the C++ nixlAgent, so this checks that too. The calls are in nixl_scenarios.py.
"""

import json
from pathlib import Path

from nixl_peer import PEER, needs_peer, run_python
from tensorferry.cli.run import SEARCH_PATH

HERE = Path(__file__).resolve().parent

INVALID = "raises nixlInvalidParamError NIXL_ERR_INVALID_PARAM"
NOT_FOUND = "raises nixlNotFoundError NIXL_ERR_NOT_FOUND"
BACKEND = "raises nixlBackendError NIXL_ERR_BACKEND"
TYPE_ERROR, RUNTIME_ERROR = "raises TypeError", "raises RuntimeError"

# By scenario and call: NIXL's outcome, and how ours starts. docs/nixl.md explains each.
DELIBERATE = {
    "back_ends": {"metadata without": (INVALID, "'bytes'"), "notifications without": (BACKEND, "dict()")},
    "descriptor_forms": {
        "xfer from tuple of triples": (TYPE_ERROR, "nixlXferDList"),
        "xfer from tuple, then list": (TYPE_ERROR, "nixlXferDList"),
        "reg from label None": (RUNTIME_ERROR, "nixlRegDList"),
        "remote from label None": (RUNTIME_ERROR, "nixlRemoteDList"),
        "reg from remote list": (TYPE_ERROR, "None"),
        "remote from registration list": (TYPE_ERROR, "None"),
        "remote from no rows": ("raises IndexError", "None"),
    },
    "registration": {
        "another device number": (NOT_FOUND, "nixl_prepped_dlist_handle"),
        "empty list": (NOT_FOUND, "nixl_prepped_dlist_handle"),
        "register an empty list": (BACKEND, "nixlRegDList"),
    },
    "making_transfers": {
        "indices: none": (INVALID, "nixl_xfer_handle"),
        "initialize: empty": (NOT_FOUND, "nixl_xfer_handle"),
        "strided: no blocks": (NOT_FOUND, "nixl_prepped_dlist_handle"),
        "indices: None": (RUNTIME_ERROR, TYPE_ERROR),
        "indices: floats": (RUNTIME_ERROR, INVALID),
        "indices: two dimensions": ("raises ValueError", INVALID),
        "strided: overlap": (NOT_FOUND, INVALID),
        "memory view": (NOT_FOUND, "raises nixlNotSupportedError"),
    },
    "life_of_a_transfer": {"its count": ("2", "3")},
    "files_by_path": {"a misspelt flag": ("None", BACKEND)},
    "notifications": {"with a back end": (TYPE_ERROR, "None")},
}


def transcripts(search_path, output):
    run_python(search_path, HERE / "nixl_transcript.py", output)
    written = json.loads(output.read_text())
    assert Path(written["package"]).is_relative_to(search_path[0])
    return written["transcripts"]


# Prints an import statement for each module in the wheels, and for each name in it that NIXL itself defines.
LIST_IMPORTS = """
import importlib, importlib.metadata
files = [file for wheel in ("nixl", "nixl-cu13") for file in importlib.metadata.files(wheel)]
paths = {str(file).split(".")[0] for file in files if file.suffix == ".py" or file.match("*.cpython-*.so")}
modules = {path.removesuffix("/__init__").replace("/", ".") for path in paths if not path.startswith("nixl_ep")}
for module in sorted({*modules, *(name.replace("_cu13", "") for name in modules)}):
    print("import", module)
    for name, value in vars(importlib.import_module(module)).items():
        is_constant = name.isupper() and name != "TYPE_CHECKING"
        is_own = name.startswith("nixl") or name == "logger" or str(getattr(value, "__module__", "")).startswith("nixl")
        if not name.startswith("_") and (is_constant or is_own):
            print("from", module, "import", name)
"""


@needs_peer
def test_every_public_module_and_name_imports():
    statements = run_python([str(PEER)], "-c", LIST_IMPORTS)
    assert {"import nixl_meta_utils", "from nixl._bindings import DRAM_SEG"} < set(statements.splitlines())
    assert str(SEARCH_PATH[0]) in run_python(SEARCH_PATH, "-c", statements + "print(nixl_meta_utils.__file__)")


@needs_peer
def test_only_the_deliberate_differences_show(tmp_path):
    theirs = transcripts([str(PEER)], tmp_path / "theirs.json")
    ours = transcripts(SEARCH_PATH, tmp_path / "ours.json")
    assert set(DELIBERATE) <= set(theirs) == set(ours)
    surprises = []
    for scenario, lines in theirs.items():
        deliberate = dict(DELIBERATE.get(scenario, {}))
        for (call, expected), (our_call, outcome) in zip(lines, ours[scenario], strict=False):
            if call in deliberate:
                listed, our_start = deliberate.pop(call)
                as_expected = expected == listed and outcome.startswith(our_start)
            else:
                as_expected = (call, expected) == (our_call, outcome)
            if not as_expected:
                surprises.append(f"{scenario}, {call}: NIXL {expected}; the stand-in {outcome}")
            if call != our_call:  # The rest follows from an earlier difference.
                break
        surprises += [f"{scenario} never got to {call}" for call in deliberate]
        if len(lines) != len(ours[scenario]):
            surprises.append(f"{scenario} made {len(lines)} calls on NIXL and {len(ours[scenario])} on the stand-in")
    assert not surprises, "\n".join(surprises)
    # Two packages that refused everything would agree too.
    assert sum(line == ["finish", "'DONE'"] for lines in ours.values() for line in lines) > 200
