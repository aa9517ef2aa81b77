"""TensorFerry's stand-in for NIXL's Python package. `tensorferry run -- COMMAND` puts it first on the path."""

# In NIXL's order, so that the bindings' nixl_thread_sync_t hides the one of _api here as well.
from nixl._api import *
from nixl._bindings import *  # type: ignore[assignment]
from nixl._utils import *
from nixl.logging import *
