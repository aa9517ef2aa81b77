"""vLLM with separate prefill and decode on TensorFerry: checks the output, kills prefill, and times the hand-off.

run.sh sets up the environment and starts this. It plays the router: prefill's reply says where the KV cache is, and
decode is given that with the same prompt.
"""

from __future__ import annotations

import contextlib
import json
import os
import statistics
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from servers import ON_TENSORFERRY, Prompt, Server, end_with_signals, metric  # type: ignore[import-not-found]

NEW_TOKENS = 24
ROUNDS, REQUESTS_PER_ROUND = 6, 5
CARGO = ("timber", "salt", "wool", "copper", "apples", "paper", "glass")


def ledger(days: int, first: int) -> str:
    """A prompt whose continuation depends on its start, so that a wrong block would show."""
    lines = (
        f"On day {day} the ferry carried {day * 37 % 91 + first} crates of {CARGO[day * first % 7]}."
        for day in range(first, first + days)
    )
    return " ".join(lines) + f" To repeat the ledger from its start: On day {first} the ferry carried"


PROMPTS = [ledger(10, 1), ledger(25, 2), ledger(60, 3)]


class Pair(NamedTuple):
    prefill: Server
    decode: Server

    def prefill_only(self, prompt: Prompt) -> Any:
        return self.prefill.complete(prompt, 1, {"do_remote_decode": True})["kv_transfer_params"]

    def bytes_read(self) -> int:
        """As TensorFerry counts them in the decode worker."""
        return int(metric(self.decode.metrics_port, "tensorferry_transfer_bytes_total", 'direction="read"'))


def text_of(reply: Any) -> str:
    return str(reply["choices"][0]["text"])


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {otherwise}")


def kv_bytes_per_token(model: str) -> int:
    config = json.loads(Path(model, "config.json").read_text())
    head = config["hidden_size"] // config["num_attention_heads"]
    return int(config["num_hidden_layers"] * config["num_key_value_heads"] * head * 2 * 4)  # K and V, in float32.


def check_output(pair: Pair, expected: list[str], token_bytes: int) -> None:
    """Equal text is not enough, since decode could have computed the prompt again."""
    for prompt, text in zip(PROMPTS, expected, strict=True):
        before = pair.bytes_read()
        reply = pair.decode.complete(prompt, NEW_TOKENS, pair.prefill_only(prompt))
        tokens, moved = reply["usage"]["prompt_tokens"], pair.bytes_read() - before
        require(text_of(reply) == text, f"the pair wrote {text_of(reply)!r}, the single server {text!r}")
        require(moved >= (tokens - 1) * token_bytes, f"only {moved} bytes crossed for {tokens} tokens")
        print(f"  {tokens} tokens: {moved / 2**20:.1f} MiB of KV crossed, and the text is the same: {text[:40]!r}")


def check_recovery(pair: Pair, expected: list[str], token_bytes: int) -> None:
    print("Killing prefill while it holds a request's KV")
    orphan, before = pair.prefill_only(PROMPTS[0]), pair.bytes_read()
    pair.prefill.kill()
    text = text_of(pair.decode.complete(PROMPTS[0], NEW_TOKENS, orphan))
    require(text == expected[0], f"decode wrote {text!r} after prefill's death, not {expected[0]!r}")
    require(pair.bytes_read() == before, "a read from the dead server was counted as done")
    print("  The read failed, decode computed the prompt itself, and the text is the same\nRestarting prefill")
    pair.prefill.start()
    pair.prefill.wait_until_ready()
    check_output(pair, expected, token_bytes)


def time_hand_off(pair: Pair, prompt: Prompt = PROMPTS[-1]) -> tuple[float, ...]:
    """Seconds of the transfer and of its post, from vLLM's metrics, and until decode's first token."""
    names = ("xfer_time_seconds_count", "xfer_time_seconds_sum", "post_time_seconds_sum")
    before = [metric(pair.decode.port, f"vllm:nixl_{name}") for name in names]
    hand_off = pair.prefill_only(prompt)
    start = time.perf_counter()
    pair.decode.complete(prompt, 1, hand_off)
    first_token = time.perf_counter() - start
    count, *seconds = (metric(pair.decode.port, f"vllm:nixl_{n}") - b for n, b in zip(names, before, strict=True))
    require(count == 1, f"one request made {count:.0f} transfers")
    return *seconds, first_token


def compare(ours: Pair, theirs: Pair) -> None:
    """The pairs take turns, and the idle one is stopped so that its threads take no time from the other."""
    times: dict[Pair, list[tuple[float, ...]]] = {ours: [], theirs: []}
    for running, idle in [(ours, theirs), (theirs, ours)] * ROUNDS:
        with idle.prefill.paused(), idle.decode.paused():
            time_hand_off(running)  # Connects and warms up.
            times[running] += [time_hand_off(running) for _ in range(REQUESTS_PER_ROUND)]
    print(f"Handing over the longest prompt, median of {ROUNDS * REQUESTS_PER_ROUND} requests, in ms")
    print(f"  {'':12}{'transfer':>10}{'post':>10}{'first token':>14}")
    for name, pair in (("TensorFerry", ours), ("NIXL", theirs)):
        transfer, post, first_token = (1e3 * statistics.median(column) for column in zip(*times[pair], strict=True))
        print(f"  {name:12}{transfer:10.1f}{post:10.2f}{first_token:14.1f}")


def main(model: str, real_nixl: str, logs: Path) -> None:
    logs.mkdir(parents=True, exist_ok=True)
    build = metadata.distribution(metadata.packages_distributions()["vllm"][0])
    print(f"Starting {build.name} {build.version} on its own, which takes a minute or two. The logs are in {logs}")
    with Server(model, logs / "single.log") as single:
        single.wait_until_ready()
        expected = [text_of(single.complete(prompt, NEW_TOKENS)) for prompt in PROMPTS]

    with contextlib.ExitStack() as servers:

        def start_pair(name: str, **options: Any) -> Pair:
            print(f"Starting prefill and decode on {name}")
            roles = ("kv_producer", "kv_consumer")
            pair = Pair(*(servers.enter_context(Server(model, logs / f"{name}-{r}.log", r, **options)) for r in roles))
            for server in pair:
                server.wait_until_ready()
            return pair

        ours = start_pair("TensorFerry", launcher=ON_TENSORFERRY)
        check_output(ours, expected, kv_bytes_per_token(model))
        check_recovery(ours, expected, kv_bytes_per_token(model))
        search_path = os.pathsep.join(filter(None, (real_nixl, os.environ.get("PYTHONPATH"))))
        compare(ours, start_pair("NIXL", environment={"PYTHONPATH": search_path}))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit("Start this through run.sh, which gives it the model, NIXL's folder and one for logs.")
    end_with_signals()
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
