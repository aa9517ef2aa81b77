"""Times pairs of servers that take turns: single hand-offs, and several clients at once."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from disaggregate import Pair, require, time_hand_off  # type: ignore[import-not-found]
from seeded_model import VOCABULARY  # type: ignore[import-not-found]
from servers import metric  # type: ignore[import-not-found]

CLIENTS, NEW_TOKENS = 8, 32
ROUNDS, HAND_OFFS_PER_ROUND, REQUESTS_PER_CLIENT = 3, 5, 6
_SHARE_OF_PEAK = 0.7  # Of the slower pair's rate, for the load that both get.
_seeds = itertools.count()


def new_prompt(tokens: int) -> list[int]:
    """No cache has it yet."""
    return random.Random(next(_seeds)).choices(range(3, VOCABULARY), k=tokens)


def _under_load(pair: Pair, lengths: Sequence[int], requests: int, pace: float = math.inf) -> tuple[float, list[float]]:
    """Requests a second, at most `pace`, and the seconds between tokens. All pairs get equally long prompts."""

    def client(seed: int) -> list[float]:
        gaps = []
        sizes = random.Random(seed).choices(range(min(lengths) // 2, max(lengths) // 2), k=requests)
        for number, tokens in enumerate(sizes):
            prompt = new_prompt(tokens)
            time.sleep(max(start + (number * CLIENTS + seed) / pace - time.perf_counter(), 0))
            hand_off = pair.prefill_only(prompt)
            with pair.decode.request(prompt, NEW_TOKENS, hand_off, stream=True, ignore_eos=True) as reply:
                events = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
            require(b'"finish_reason":"length"' in events[-1][1], f"a request ended with {events[-1][1]!r}")
            gaps += [later - earlier for (earlier, _), (later, _) in itertools.pairwise(events)]
        return gaps

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        gaps = [gap for each in threads.map(client, range(CLIENTS)) for gap in each]
    rate = CLIENTS * requests / (time.perf_counter() - start)
    require(not metric(pair.decode.port, "vllm:nixl_num_failed_transfers_total"), "decode computed prompts itself")
    return rate, gaps


def compare(pairs: Mapping[str, Pair], lengths: Sequence[int]) -> None:
    """The idle pairs are stopped, so that their threads take no time from the one that is timed."""
    # A fresh cache hands out adjacent blocks, which merge into a few large copies.
    pace = _SHARE_OF_PEAK * min(_under_load(pair, lengths, 200 // CLIENTS)[0] for pair in pairs.values())
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, pair in [*pairs.items()] * ROUNDS:
        with contextlib.ExitStack() as idle:
            for server in (server for other in pairs.values() if other is not pair for server in other):
                idle.enter_context(server.paused())
            for tokens in [*lengths] * HAND_OFFS_PER_ROUND:
                transfer, _, first_token = time_hand_off(pair, new_prompt(tokens))
                found[f"{tokens} tokens: transfer, ms"][name].append(1e3 * transfer)
                found[f"{tokens} tokens: decode's first token, ms"][name].append(1e3 * first_token)
            rate, gaps = _under_load(pair, lengths, REQUESTS_PER_CLIENT)
            found[f"{CLIENTS} clients: requests a second"][name].append(rate)
            found[f"{CLIENTS} clients: gap between tokens, ms"][name] += [1e3 * gap for gap in gaps]
            # The pair that serves more requests has more prefill on the same GPU, so gaps compare only at one rate.
            _, gaps = _under_load(pair, lengths, REQUESTS_PER_CLIENT, pace)
            found[f"{pace:.1f} requests a second: gap between tokens, ms"][name] += [1e3 * gap for gap in gaps]
    print(f"  {'Medians':48}" + "".join(f"{name:>18}" for name in pairs))
    for figure, values in found.items():
        print(f"  {figure:48}" + "".join(f"{statistics.median(values[name]):18.2f}" for name in pairs))
