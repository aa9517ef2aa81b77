"""A small MoE layer, its dense reference and its rank processes, for the drivers of the engines' dispatchers."""

import os
import socket
from typing import NamedTuple
from unittest import mock

import torch

RANKS, LOCAL_EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 4, 4, 3, 2048, 32
EXPERTS = RANKS * LOCAL_EXPERTS
BLOCK = 128
TOLERANCE = 0.01  # Of a token's norm, since BF16 rounds up to three times.
# The tokens of each rank, and how many experts, from the first, they choose among.
STEPS = [((32, 32, 32, 32), EXPERTS), ((5, 0, 17, 1), EXPERTS), ((9, 32, 2, 7), LOCAL_EXPERTS), ((1, 1, 1, 1), EXPERTS)]

torch.set_num_threads(1)  # Threads would not survive the fork.
_seeded = torch.Generator().manual_seed(0)
UP = torch.randn(EXPERTS, HIDDEN, 32, generator=_seeded) / HIDDEN**0.5 / 4
DOWN = torch.randn(EXPERTS, 32, HIDDEN, generator=_seeded)


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def batch(seed, tokens, among=EXPERTS):
    """FP8 holds the rows exactly, with scales that differ by block, so one tolerance serves every type."""
    generator = torch.Generator().manual_seed(seed * RANKS + torch.distributed.get_rank())
    blocks = torch.randint(-7, 8, (tokens, HIDDEN // BLOCK, BLOCK), generator=generator)
    blocks[..., 0] = 7
    x = blocks * 2.0 ** torch.randint(-2, 2, (*blocks.shape[:2], 1), generator=generator)
    ids = torch.rand(tokens, among, generator=generator).topk(TOP_K).indices
    return Batch(x.flatten(1).bfloat16(), ids, 0.5 + torch.rand(tokens, TOP_K, generator=generator))


def steps():
    """Each step's batch for this rank, and the tokens of all ranks."""
    for seed, (tokens, among) in enumerate(STEPS):
        yield batch(seed, tokens[torch.distributed.get_rank()], among), tokens


def expert(number, rows):
    return torch.tanh(rows.float() @ UP[number]) @ DOWN[number]


def dense(x, ids, weights):
    """Every expert on every token, with no communication."""
    gates = torch.zeros(len(x), EXPERTS).scatter_add(1, ids.clamp(min=0), weights * (ids >= 0))
    return sum(gates[:, number, None] * expert(number, x) for number in range(EXPERTS))


def first_expert():
    return torch.distributed.get_rank() * LOCAL_EXPERTS


def quantised(x):
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / 448
    return (blocks / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


def plain(rows, scales):
    """Scales are float32, or exponents of a byte each, packed in int32."""
    if scales is None:
        return rows.float()
    if scales.dtype == torch.int32:
        scales = 2.0 ** (scales.new_empty(scales.shape).copy_(scales).view(torch.uint8).float() - 127)
    return rows.float() * scales.repeat_interleave(BLOCK, -1)


def experts_by_slab(rows, scales, counts):
    """For [experts, rows, hidden]. Rows past the counts are NaN, which a combine must not read."""
    results = torch.full(rows.shape, torch.nan, dtype=torch.bfloat16)
    for local, count in enumerate(counts.tolist()):
        mine = plain(rows[local, :count], None if scales is None else scales[local, :count])
        results[local, :count] = expert(first_expert() + local, mine)
    return results


def experts_by_id(rows, local_ids, weights):
    """The weighted sum of this rank's experts for each row, and how many rows each expert had."""
    results, counts = torch.zeros(rows.shape), []
    for local in range(LOCAL_EXPERTS):
        row, choice = torch.where(local_ids == local)
        results[row] += weights[row, choice, None] * expert(first_expert() + local, rows[row])
        counts.append(len(row))
    return results.bfloat16(), counts


def error(got, expected):
    assert got.shape == expected.shape, (got.shape, expected.shape)
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    assert (errors < TOLERANCE).all(), f"rank {torch.distributed.get_rank()} is off by {errors.tolist()}"
    return max(errors.flatten().tolist(), default=0.0)


def report(name, errors):
    worst = torch.tensor(max(errors))
    torch.distributed.all_reduce(worst, torch.distributed.ReduceOp.MAX)
    if torch.distributed.get_rank() == 0:
        print(f"{name}: {len(errors)} results on each of {RANKS} ranks, off by at most {worst:.2%}", flush=True)


def zeros_on_the_cpu():
    """The engines make masks and probes with torch.zeros(..., device="cuda")."""
    zeros = torch.zeros
    return mock.patch("torch.zeros", lambda *sizes, device=None, **more: zeros(*sizes, **more))


def _rank(rank, drive, port, arguments):
    drive(rank, f"tcp://127.0.0.1:{port}", *arguments)
    torch.distributed.barrier()


def on_ranks(drive, *arguments):
    """Calls drive(rank, address, *arguments) in new processes. They are forked, since an engine is slow to import."""
    import deep_ep

    if "tensorferry" not in deep_ep.__file__:
        raise SystemExit("deep_ep is not the stand-in; start this with `tensorferry run --`")
    os.environ.update(TENSORFERRY_BIND="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torch.multiprocessing.start_processes(_rank, (drive, port, arguments), RANKS, start_method="fork")
