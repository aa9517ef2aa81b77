"""SGLang's server, with its KV cache registered as DRAM. SGLang itself calls it VRAM, even on a CPU."""

import runpy

from sglang.srt.disaggregation.nixl import transport

transport._mem_kind = lambda device: "DRAM"  # Its scheduler is spawned, and so runs this too.

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
