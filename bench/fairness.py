"""Times reads of 4 KiB beside one large read, over tcp at 1 Gbit/s. Needs iproute2.

It limits the loopback interface, so it runs itself in a new network namespace.
"""

from __future__ import annotations

import os
import subprocess
import sys

import numpy as np

import tensorferry
from tensorferry.testing.gpu import why_no_gpu
from tensorferry.testing.pool import MIB, Pool

LENGTH, PIECE = 256 * MIB, 4096
ISOLATED = "--in-own-namespace"


def measure(kind: str) -> None:
    pools = Pool(kind, LENGTH), Pool(kind, LENGTH)
    with tensorferry.Agent(paths="tcp") as owner, tensorferry.Agent(paths="tcp") as reader:
        theirs = owner.register_address(pools[0].address, LENGTH)
        mine = reader.register_address(pools[1].address, LENGTH)
        peer = reader.add_peer(owner.metadata())
        lists = reader.prepare(mine.blocks(PIECE)), peer.prepare(theirs.blocks(PIECE))
        small = reader.make_transfer("read", *lists, [0], [0])
        small.post().wait()
        large, times = reader.read(*lists), []
        while not large.poll():
            times.append(small.post().wait().duration * 1e3)
    print(f"{kind}: median {np.median(times):.1f} ms, longest {max(times):.1f}")


if __name__ == "__main__":
    if sys.argv[1:] != [ISOLATED]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, __file__, ISOLATED])
    for command in ("ip link set lo up", "tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 20ms"):
        subprocess.run(command.split(), check=True)
    for memory in ("dram",) if why_no_gpu() else ("dram", "vram"):
        measure(memory)
