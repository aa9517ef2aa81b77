import sys


def alias(name: str) -> None:
    """Makes `name` mean this package and its modules, so that no class exists twice."""
    for suffix in ("", ".buffer", ".nixl_ep_cpp", ".utils"):
        sys.modules[name + suffix] = sys.modules["nixl_ep" + suffix]
