"""The peer that a soak kills. Until then it reads from the survivor, and writes to it under a lease."""

from __future__ import annotations

import os
import sys
import threading

import numpy as np

import tensorferry
from tensorferry.cli.soak import load


class Victim:
    def __init__(self, name: str, path: str, kind: str, salt: int) -> None:
        self._agent = tensorferry.Agent(name, paths=path, bind="127.0.0.1", copy_threads=1, log="error")
        self._random = np.random.default_rng(salt)
        holder = load.Holder(self._agent, kind)
        self._source, self._sink, self._copy = holder.add(salt), holder.add(), holder.add()

    def metadata(self) -> bytes:
        return self._agent.metadata()

    def start(self, metadata: bytes, token: bytes, survivors_salt: int) -> None:
        peer = self._agent.add_peer(metadata)
        threading.Thread(target=self._keep_busy, args=(peer, peer.borrow(token), survivors_salt), daemon=True).start()

    def _keep_busy(self, peer: tensorferry.Peer, loan: tensorferry.Loan, salt: int) -> None:
        source, lent = peer.regions
        expected = load.pattern(salt)
        try:
            while True:
                shuffle = load.Shuffle(self._random)
                self._copy[0].clear()
                write = load.Shuffle(self._random).post(
                    self._agent, True, self._source[1], peer, lent, loan=loan, priority="bulk"
                )
                shuffle.post(self._agent, False, self._copy[1], peer, source).wait(load.PATIENCE)
                shuffle.check(self._copy[0].contents(), expected)
                write.wait(load.PATIENCE)
        except Exception as error:
            print(f"{self._agent.name} failed: {error}", file=sys.stderr, flush=True)
            os._exit(1)
