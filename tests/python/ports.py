"""Ports for servers that cannot pick their own."""

import contextlib
import itertools
import os
import socket

# Below those that the system hands out, so that no connection takes one before its server starts, or while it restarts.
_PORTS = range(20000, 32000)
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_SHARE = _PORTS[_WORKER :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
# Two runs on one machine start at different places.
_candidates = itertools.islice(itertools.cycle(_SHARE), os.getpid() * 997 % len(_SHARE), None)


def free_port():
    for port in itertools.islice(_candidates, len(_SHARE)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("there is no free port")
