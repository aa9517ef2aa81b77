"""The transfers that both sides of a soak keep running, and their checks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorferry
from tensorferry.cli.failure import CommandFailed
from tensorferry.cli.pool import MIB, Pool

POOL_BYTES = 2 * MIB
PATIENCE = 60
_PIECES = (512, 4096, 32768, 262144)


class Holder:
    """An agent's pools."""

    def __init__(self, agent: tensorferry.Agent, kind: str) -> None:
        self._agent, self._kind = agent, kind

    def add(self, salt: int | None = None) -> tuple[Pool, tensorferry.Region]:
        pool = Pool(self._kind, POOL_BYTES)
        if salt is not None:
            pool.fill(salt)
        return pool, self._agent.register_address(pool.address, pool.length, read_only=salt is not None)


def pattern(salt: int) -> NDArray[np.uint8]:
    pool = Pool("dram", POOL_BYTES)
    pool.fill(salt)
    return pool.contents()


class Shuffle:
    """A whole pool in pieces of a random size and order."""

    def __init__(self, random: np.random.Generator) -> None:
        self.piece = int(random.choice(_PIECES))
        self.order = random.permutation(POOL_BYTES // self.piece)

    def post(
        self,
        agent: tensorferry.Agent,
        write: bool,
        local: tensorferry.Region,
        peer: tensorferry.Peer,
        remote: tensorferry.Region,
        **options: Any,
    ) -> tensorferry.Transfer:
        lists = agent.prepare(local.blocks(self.piece)), peer.prepare(remote.blocks(self.piece))
        return (agent.write if write else agent.read)(*lists, None, self.order, **options)

    def check(self, found: NDArray[np.uint8], remote: NDArray[np.uint8]) -> None:
        if wrong := np.count_nonzero(found.reshape(-1, self.piece) != remote.reshape(-1, self.piece)[self.order]):
            raise CommandFailed(f"a transfer in pieces of {self.piece} bytes succeeded with {wrong} wrong bytes")


def succeeds(transfer: tensorferry.Transfer) -> bool:
    """False if the peer was lost, and then no more bytes move."""
    try:
        transfer.wait(PATIENCE)
    except TimeoutError:
        raise CommandFailed(f"a transfer hung for {PATIENCE} s") from None
    except tensorferry.Error as error:
        if error.code is not tensorferry.ErrorCode.PEER_LOST:
            raise
        transfer.cancel(PATIENCE)
        return False
    return True
