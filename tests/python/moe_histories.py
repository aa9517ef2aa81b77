"""What happens to a group of MoE ranks: deaths, pauses, and random series of them."""

import os

from harness import raises
from moe_harness import PATIENCE
from tensorferry.testing.moe.workload import MOMENTS, Fault

# Only while a rank is expected to miss it.
DEADLINE = 1.5
SEEDS = range(int(os.environ.get("MOE_TEST_SEEDS", "1")))


def each_rank(group, method, arguments):
    return group.call_each("ask", {rank: (method, [own], {}) for rank, own in arguments.items()})


def kill(group, victim, moment):
    group.ask_all("set_timeout", DEADLINE)
    rounds = group.new_rounds(3)
    group.run_together(rounds, {victim: [Fault(rounds[1].seed, moment)]})
    group.ask_all("set_timeout", PATIENCE)
    for rank in group.members:
        with raises("TIMEOUT|PEER_LOST", f"rank {victim} is masked"):
            group.call_each("ask", {rank: ("check", [], {})})


def sit_out(group, rank):
    """The rank and the others mask each other, and run different numbers of rounds."""
    others = [other for other in group.members if other != rank]
    peers = {rank: others} | {other: [rank] for other in others}
    each_rank(group, "mask", peers)
    apart = {rank: [group.new_rounds(3, combines=False)]} | dict.fromkeys(others, (group.new_rounds(1),))
    assert group.call_each("run_rounds", apart) == {rank: [rank]} | dict.fromkeys(others, sorted(others))
    each_rank(group, "unmask", peers)


def run_random_history(group, random):
    for event in random.permutation(["kill", "leave", "sit out", "join", "join"]):
        rank = int(random.choice(list(group.members)))
        absent = sorted(set(range(4)) - set(group.members))
        if event == "join" and absent:
            group.admit([int(random.choice(absent))])
        elif event == "kill":
            kill(group, rank, random.choice(MOMENTS))
        elif event == "leave":
            group.dismiss([rank])
        else:
            sit_out(group, rank)
        rounds = [round_ for _ in range(4) for round_ in group.new_rounds(1, combines=bool(random.integers(3)))]
        delays = {rank: [Fault(rounds[rank].seed, random.choice(MOMENTS), 0.01)] for rank in group.members}
        group.run_together(rounds, delays)
