"""NumPy, imported at its first use. That takes several times as long as all else up to a first agent."""

from __future__ import annotations

import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

__all__ = ["np"]

# A child that is forked in the middle of another thread's import would wait for its end for ever.
_importing = threading.RLock()
os.register_at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)


class _DeferredNumpy:
    def __getattr__(self, name: str) -> Any:
        with _importing:
            value = getattr(importlib.import_module("numpy"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _DeferredNumpy()
