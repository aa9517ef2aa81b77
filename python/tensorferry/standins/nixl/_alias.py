import sys


def alias(name: str) -> None:
    """Makes `name` mean this package. Its modules are entered too, or they would be loaded a second time."""
    for module in ("", "._api", "._bindings", "._utils", ".logging"):
        sys.modules[name + module] = sys.modules["nixl" + module]
