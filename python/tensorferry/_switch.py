"""Puts the chosen stand-ins in place while Python starts.

The wheel has a copy of this file outside the package, as `_tensorferry_switch`, which tensorferry.pth runs in every
interpreter of the environment. So it imports nothing of TensorFerry's, and nothing slow unless a stand-in is chosen.
"""

import os
import sys

# Each stand-in, and the modules that it answers for. Its shared libraries are in libraries/NAME.
MODULES = {
    "nixl": ("nixl", "nixl_cu12", "nixl_cu13", "nixl_meta_utils"),
    "nixl_ep": ("nixl_ep", "nixl_ep_cu12", "nixl_ep_cu13"),
    "deep_ep": ("deep_ep", "deep_ep_cpp", "deep_ep_v25"),
    "nccl_ep": ("nccl.ep",),
}
VARIABLE = "TENSORFERRY_STANDINS"
# Written by `tensorferry switch on`, beside the wheel's copy of this file. The variable wins over it.
SWITCH_FILE = os.path.join(os.path.dirname(__file__), "tensorferry.switch")


def parse(text: str) -> list[str]:
    """Reads `all`, `none`, or names with commas between them."""
    names = [name.strip() for name in text.split(",")]
    if names in (["all"], ["none"]):
        return list(MODULES) if names == ["all"] else []
    for name in names:
        if name not in MODULES:
            raise ValueError(f"{name!r} is not a stand-in; the stand-ins are {', '.join(MODULES)}")
    return [name for name in MODULES if name in names]


def spell(names: list[str]) -> str:
    """The text that parse() reads as these names."""
    return ",".join(names) or "none"


def library_folders(package: str, names: list[str]) -> list[str]:
    return list(filter(os.path.isdir, (os.path.join(package, "libraries", name) for name in names)))


def switched_to(path: str) -> str:
    """The text of a switch file, which is empty if there is none."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except FileNotFoundError:
        return ""


def start(package: str | None = None, otherwise: str = "") -> None:
    """`package` is TensorFerry's folder, by default the one that an import would find. It may be called repeatedly."""
    variable = os.environ.get(VARIABLE, "").strip()
    try:
        names = parse(variable or otherwise or switched_to(SWITCH_FILE) or "none")
    except ValueError as error:
        # Ending the interpreter would also end `tensorferry switch`, which mends the file.
        print(f"tensorferry: nothing is switched: {VARIABLE if variable else SWITCH_FILE}: {error}", file=sys.stderr)
        return
    if names and (package := package or _importable_package()):
        _offer_modules(package, names)
        _load_libraries(package, names)


def _importable_package() -> str | None:
    from importlib.util import find_spec

    found = find_spec("tensorferry")
    return os.path.dirname(found.origin) if found and found.origin else None


def _offer_modules(package: str, names: list[str]) -> None:
    from importlib.machinery import SOURCE_SUFFIXES, FileFinder, ModuleSpec, PathFinder, SourceFileLoader
    from types import ModuleType

    standins = os.path.join(os.path.dirname(os.path.realpath(os.path.join(package, "__init__.py"))), "standins")
    hidden = {module.split(".")[0] for name, modules in MODULES.items() if name not in names for module in modules}

    # All stand-ins share one folder. The search for a hidden module goes on along the path, to the real package.
    class ChosenOnly(FileFinder):
        def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
            return None if fullname in hidden else super().find_spec(fullname, target)

    def finder_for(folder: str) -> FileFinder:
        if folder != standins:
            raise ImportError("not the folder of TensorFerry's stand-ins")
        return ChosenOnly(folder, (SourceFileLoader, SOURCE_SUFFIXES))

    # Our folder `nccl` only adds to a namespace, and Python passes it over if another has an __init__.py.
    class NcclEpFinder:
        @staticmethod
        def find_spec(fullname: str, path: object = None, target: ModuleType | None = None) -> ModuleSpec | None:
            return PathFinder.find_spec(fullname, [os.path.join(standins, "nccl")]) if fullname == "nccl.ep" else None

    if "nccl_ep" in names:
        sys.meta_path.insert(0, NcclEpFinder)
    if hidden:
        sys.path_hooks.insert(0, finder_for)
        sys.path_importer_cache.pop(standins, None)
    folders = [standins, os.path.join(standins, "distributions")] if "nixl" in names else [standins]
    sys.path[:] = [*folders, *(entry for entry in sys.path if entry not in folders)]


def _load_libraries(package: str, names: list[str]) -> None:
    """A running process cannot change its loader's path, but dlopen() of a bare name finds a library that is loaded."""
    for folder in library_folders(package, names):
        if folder not in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep):
            import ctypes

            for file in os.listdir(folder):
                ctypes.CDLL(os.path.join(folder, file))
