"""Runs the scenarios of nixl_scenarios.py on whichever `nixl` is on the path, and writes down what each call gave.

Usage: python nixl_transcript.py OUTPUT.json [SCENARIO ...]
"""

import hashlib
import json
import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

import nixl
import numpy as np

BLOCK, BLOCKS = 256, 32


class Transcript:
    """Calling it with a label and a call records the result's type and value, or the exception's class and status."""

    def __init__(self, folder):
        self.folder = folder  # Empty, for a scenario's files.
        self.lines = []
        self.sides = []

    def __call__(self, label, call, *arguments, **keywords):
        result = None
        try:
            result = call(*arguments, **keywords)
            outcome = self._describe(result)
        except Exception as error:
            name = type(error).__name__
            outcome = f"raises {name}" + (f" {str(error).split(':')[0]}" if name.startswith("nixl") else "")
        self.lines.append((label, outcome))
        return result

    def _describe(self, value):
        kind = type(value).__name__
        if kind in ("list", "tuple"):
            return f"{kind}({', '.join(map(self._describe, value))})"
        if isinstance(value, dict):
            return f"dict({', '.join(sorted(f'{key!r}: {self._describe(each)}' for key, each in value.items()))})"
        if isinstance(value, np.ndarray):
            return "bytes with hash " + hashlib.sha256(value).hexdigest()[:16]
        if kind.endswith("DList"):
            return f"{kind}({value.getType().name}, {self._describe([value[at] for at in range(value.descCount())])})"
        if kind.startswith("nixl"):
            return f"{kind}.{value.name}" if kind.endswith("_t") else kind
        for side in self.sides if kind == "int" else ():
            if 0 <= value - side.address <= side.pool.nbytes:
                return f"{side.name}+{value - side.address}"
        return repr(value)

    def side(self, name, **config):
        self.sides.append(Side(name, len(self.sides), config))
        return self.sides[-1]

    def pair(self, **config):
        """Two registered sides, of which the first knows the second."""
        near, far = self.side("near", **config), self.side("far")
        near.register(), far.register()
        near.agent.add_remote_agent(far.agent.get_agent_metadata())
        return near, far

    def progress(self):
        """NIXL's agents have no progress thread here, because it would take a core each."""
        for side in self.sides:
            if "UCX" in side.agent.backends:
                side.agent.update_notifs()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"nothing happened after {self.lines[-1:]}")
            self.progress()
            time.sleep(0.0002)

    def finish(self, side, handle, message=b""):
        """Posts and waits. Whether a failure comes from the post or from a later poll is left open."""
        assert side.agent.transfer(handle, message) in ("DONE", "PROC")
        self.until(lambda: side.agent.check_xfer_state(handle) != "PROC")
        return side.agent.check_xfer_state(handle)

    def messages(self, sender, receiver):
        """All that has come since the last call. A marker that is sent behind them says when that is."""
        marker = uuid.uuid4().bytes
        sender.agent.send_notif(receiver.name, marker)
        self.until(lambda: receiver.agent.check_remote_xfer_done(sender.name, marker))
        return receiver.agent.notifs.pop(sender.name)


class Side:
    def __init__(self, name, seed, config):
        self.name = name
        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False, **config))
        # With a gap on each side, so that no address belongs to two pools.
        self.pool = np.random.default_rng(seed).integers(0, 256, (BLOCKS + 8, BLOCK), np.uint8)[4:-4]
        self.address = self.pool.ctypes.data
        self.blocks = [(self.address + block * BLOCK, BLOCK, 0) for block in range(BLOCKS)]

    def register(self, first=0, count=BLOCKS):
        return self.agent.register_memory([(self.address + first * BLOCK, count * BLOCK, 0, "")], "DRAM")

    def descs(self, *blocks):
        return self.agent.get_xfer_descs([self.blocks[block] for block in blocks], "DRAM")

    def lists(self, other):
        local = self.agent.prep_xfer_dlist("NIXL_INIT_AGENT", self.blocks, "DRAM")
        return local, self.agent.prep_xfer_dlist(other.name, other.blocks, "DRAM")


if __name__ == "__main__":
    from nixl_scenarios import SCENARIOS

    transcripts = {}
    for name in sys.argv[2:] or SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            transcript = Transcript(Path(folder))
            SCENARIOS[name](transcript)
        transcripts[name] = transcript.lines
    Path(sys.argv[1]).write_text(json.dumps({"package": nixl.__file__, "transcripts": transcripts}))
    if "tensorferry" not in sys.modules:
        os._exit(0)  # NIXL can crash while the interpreter ends.
