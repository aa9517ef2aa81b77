"""The real NIXL, which is kept apart from the tests' environment: in build/peer, or where TEST_NIXL_PEER says."""

import os
from pathlib import Path

import pytest

PEER = Path(os.environ.get("TEST_NIXL_PEER") or Path(__file__).resolve().parents[2] / "build" / "peer").resolve()

needs_peer = pytest.mark.skipif(
    not (PEER / "nixl").is_dir(), reason=f"needs the real NIXL: scripts/install_peer.sh PYTHON {PEER}"
)
