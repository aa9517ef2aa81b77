"""Checks vLLM with separate prefill and decode on one GPU, in several configurations, and times it beside NIXL.

It needs vLLM 0.35 or later, TensorFerry and the real NIXL in this Python, a GPU of 80 GB, and no network.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import figures  # type: ignore[import-not-found]
import seeded_model  # type: ignore[import-not-found]
import torch
from disaggregate import Pair, require  # type: ignore[import-not-found]
from servers import ON_TENSORFERRY, Server, end_with_signals  # type: ignore[import-not-found]

CASES = {
    "exact": "CUDA graphs for decode, without torch.compile",
    "sleep": "each server sleeps and wakes",
    "compiled": "vLLM's default, torch.compile",
    "host-buffer": "kv_buffer_device=cpu",
    "extensible": "prefill's cache grows",
    "figures": "transfers and tokens timed beside NIXL",
}
_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
_ONLY_GRAPHS = ("--compilation-config", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}')


class Run:
    def __init__(self, model: Path, logs: Path, on_gpu: bool) -> None:
        self._model, self._logs, self._on_gpu = model, logs, on_gpu
        sizes = seeded_model.KV_OF_QWEN3_8B if on_gpu else seeded_model.TINY
        seeded_model.write(model, sizes)
        self._token_bytes = sizes.kv_values_per_token * (2 if on_gpu else 4)
        # One past a block, so that a prefix hit and a hand-off both compute just the last token.
        self._lengths = (1025, 8193) if on_gpu else (129, 513)

    def _flags(self, case: str, role: str | None) -> list[str]:
        flags = ["--max-model-len", str(2 * (self._lengths[-1] - 1)), "--max-num-seqs", "32"]
        flags += ["--max-num-batched-tokens", str(self._lengths[-1] + 255), "--disable-uvicorn-access-log"]
        if not self._on_gpu:
            eager = [] if case == "compiled" else ["--enforce-eager"]
            return [*flags, *eager, "--dtype", "float32", "--kv-cache-memory-bytes", "64M"]
        if (case, role) == ("extensible", "kv_producer"):  # It sizes itself from what the whole GPU has in use.
            flags += ["--enable-extensible-kv-cache", "--gpu-memory-utilization", "0.7"]
        else:
            flags += ["--kv-cache-memory-bytes", "5G"]
        return flags + ["--enable-sleep-mode"] * (case == "sleep") + [*_ONLY_GRAPHS] * (case != "compiled")

    def _server(self, case: str, name: str, role: str | None, **variables: str) -> Any:
        if case == "sleep" and self._on_gpu:
            variables["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        return Server(
            str(self._model),
            self._logs / f"{case}-{name.replace(' ', '-')}-{role or 'alone'}.log",
            role,
            ON_TENSORFERRY if name == "TensorFerry" else (),
            _VARIABLES | variables,
            self._flags(case, role),
            "cuda" if self._on_gpu and case != "host-buffer" else "cpu",
        )

    def _pair(self, servers: contextlib.ExitStack, case: str, name: str, **variables: str) -> Any:
        roles = ("kv_producer", "kv_consumer")
        return Pair(*(servers.enter_context(self._server(case, name, role, **variables)) for role in roles))

    def _is_exact(self, pair: Pair, single: Server, tokens: int, with_a_wrong_block: bool = False) -> bool:
        """The reference is the second answer, a prefix hit, since a whole prompt at once rounds differently."""
        prompt = figures.new_prompt(tokens)

        def answer(server: Server, hand_off: Any = None) -> Any:
            reply = server.complete(prompt, figures.NEW_TOKENS, hand_off, logprobs=0, ignore_eos=True)
            return [reply["choices"][0]["logprobs"][key] for key in ("tokens", "token_logprobs")]

        before, hand_off = pair.bytes_read(), pair.prefill_only(prompt)
        if with_a_wrong_block:
            blocks = hand_off["remote_block_ids"][0]
            blocks[0] = blocks[-1]
        got = answer(pair.decode, hand_off)
        moved = pair.bytes_read() - before
        require(moved >= (tokens - 1) * self._token_bytes, f"only {moved} bytes crossed for {tokens} tokens")
        answer(single)
        return bool(got == answer(single))

    def _check(self, pair: Pair, single: Server, when: str = "") -> None:
        for tokens in self._lengths:
            require(self._is_exact(pair, single, tokens), f"{tokens} tokens{when}: the pair differs from one server")
            print(f"  {tokens} tokens{when}: the KV cache crossed, and tokens and log probabilities are equal")

    def check(self, case: str) -> None:
        with contextlib.ExitStack() as servers:
            single = servers.enter_context(self._server(case, "single", None))
            pair = self._pair(servers, case, "TensorFerry")
            for server in (single, *pair):
                server.wait_until_ready()
            self._check(pair, single)
            require(not self._is_exact(pair, single, self._lengths[0], True), "a wrong block went unnoticed")
            print("  With one wrong block they differ")
            for role, server in pair._asdict().items() if case == "sleep" else ():
                server.post("/sleep?level=1").close()
                server.post("/wake_up").close()
                self._check(pair, single, f" after {role} slept")

    def time(self) -> None:
        # Without NVLink, NIXL would otherwise read VRAM over TCP.
        settings = {"TensorFerry": {}, "NIXL": {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}}
        with contextlib.ExitStack() as servers:
            pairs = {name: self._pair(servers, "figures", name, **more) for name, more in settings.items()}
            for pair in pairs.values():
                for server in pair:
                    server.wait_until_ready()
            figures.compare(pairs, self._lengths)


def _options() -> argparse.Namespace:
    listing = "cases:\n" + "\n".join(f"  {name:14}{meaning}" for name, meaning in CASES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="(default: all)")
    parser.add_argument("--logs", type=Path, default=Path("build/vllm-logs"), help="(default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model and a CPU build of vLLM")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"{unknown[0]!r} is not a case; choose from {', '.join(CASES)}")
    options.cases = options.cases or [*CASES]
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --rehearse runs on the CPU")
    nixl = importlib.util.find_spec("nixl")
    if "figures" in options.cases and (nixl is None or "standins" in Path(nixl.origin or "").parts):
        parser.error("the figures need the real NIXL: install it, and start this without switching to the stand-ins")
    return options


def main() -> None:
    options = _options()
    end_with_signals()
    options.logs.mkdir(parents=True, exist_ok=True)
    print(f"On {'the CPU' if options.rehearse else torch.cuda.get_device_name()}. The logs are in {options.logs}")
    with tempfile.TemporaryDirectory() as model:
        run = Run(Path(model), options.logs, not options.rehearse)
        for case in options.cases:
            print(f"{case}: {CASES[case]}", flush=True)
            if options.rehearse and case in ("host-buffer", "extensible"):
                print("  Not run: it differs from `exact` only on a GPU")
            elif case == "figures":
                run.time()
            else:
                run.check(case)


if __name__ == "__main__":
    main()
