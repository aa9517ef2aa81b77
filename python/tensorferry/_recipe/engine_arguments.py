"""Reads the user's flags for an engine as the engine would."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# vLLM takes any beginning of a flag that no other flag shares.
_ABBREVIATIONS = {
    "--tensor-p": "--tensor-parallel-size",
    "--pi": "--pipeline-parallel-size",
    "--prefill-c": "--prefill-context-parallel-size",
    "--data-parallel-size-": "--data-parallel-size-local",
    "--data-parallel-st": "--data-parallel-start-rank",
    "--data-parallel-a": "--data-parallel-address",
    "--kv-t": "--kv-transfer-config",
    "--no-enable-cum": "--no-enable-cumem-allocator",
    "--shu": "--shutdown-timeout",
}


class Flag(NamedTuple):
    word: str
    name: str
    value: str


def _full_name(flag: str) -> str:
    return next(
        (full for start, full in _ABBREVIATIONS.items() if flag.startswith(start) and full.startswith(flag)), flag
    )


def flags(words: Sequence[str]) -> Iterator[Flag]:
    """Each word as if it were a flag with a value, since only vLLM knows which are."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name = _full_name(re.split(r"[=.]", word)[0].replace("_", "-"))  # vLLM accepts all these spellings.
        yield Flag(word, name, word.partition("=")[2] or following)


def sglang_flags(words: Sequence[str], known: Sequence[str]) -> Iterator[Flag]:
    """Likewise. A beginning of a known flag stands for it, since SGLang either takes it so or refuses it."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        start, _, value = word.partition("=")
        name = next((full for full in known if len(start) > len("--") and full.startswith(start)), start)
        yield Flag(word, name, value or following)
