"""Keeps a Hugging Face MoE model's tokens right while expert-parallel ranks get SIGKILL.

Each expert is on two of three ranks, on the CPU. One rank is killed, a new one pulls its experts from the survivors,
and then another is killed. The tokens must be those of the unsharded model. It needs PyTorch and Transformers.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

import tensorferry
from tensorferry import moe, weights

RANKS, LENGTH = 3, 15
PROMPTS = ("The capital of France is", "One, two, three,", "Water boils at")
KILLS, REPLACEMENTS = {2: 2, 6: 1}, {4: 2}  # The rank, by step.


def load_model(name: str | None) -> tuple[Any, Any]:
    """Gives the model and its tokenizer, if it has one.

    It is in FP32, because rounding to BF16 in other places than the unsharded model could change a token.
    """
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, experts_implementation="eager"
        )
        return model, transformers.AutoTokenizer.from_pretrained(name)
    torch.manual_seed(0)
    dense = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    sparse = {"moe_intermediate_size": 64, "num_experts": 12, "num_experts_per_tok": 4, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(
        **dense, **sparse, num_hidden_layers=2, initializer_range=0.2, experts_implementation="eager"
    )
    return transformers.Qwen3MoeForCausalLM(config).eval(), None


def moe_blocks(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(getattr(module, "experts", None), "gate_up_proj")]


def next_token(model: Any, tokens: list[int]) -> int:
    return int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax())


class ReplicatedExperts(torch.nn.Module):  # type: ignore[misc]
    """Takes the place of a layer's experts, and keeps only those of this rank's slots. A new rank's are zeros."""

    def __init__(self, whole: Any, layer: int, experts: list[int], exchange: moe.Exchange, is_new: bool) -> None:
        super().__init__()
        self.layer, self.exchange, self.activation, self.dies = layer, exchange, whole.act_fn, False
        self.slots = [(whole.gate_up_proj[expert], whole.down_proj[expert]) for expert in experts]
        if is_new:
            self.slots = [(torch.zeros_like(gate_up), torch.zeros_like(down)) for gate_up, down in self.slots]
        # A name says which expert, not which slot, so any replica can supply it.
        self.by_name = {
            f"{layer}.{expert}.{part}": tensor
            for expert, slot in zip(experts, self.slots, strict=True)
            for part, tensor in zip(("gate_up", "down"), slot, strict=True)
        }

    def forward(self, x: Any, ids: Any, router_weights: Any) -> Any:
        slots = self.exchange.find_slots(ids, layer=self.layer)
        arrivals = self.exchange.dispatch(x, slots, router_weights, format="opaque")
        if self.dies:
            os.kill(os.getpid(), signal.SIGKILL)
        for rows, count, (gate_up, down) in zip(arrivals.rows, arrivals.expert_counts, self.slots, strict=True):
            gate, up = (rows[:count] @ gate_up.T).chunk(2, dim=-1)
            rows[:count] = self.activation(gate) * up @ down.T
        return self.exchange.combine(arrivals.rows, arrivals.handle)


class Rank:
    def __init__(self, rank: int, store: str, model: Any, is_new: bool) -> None:
        self.model, self.blocks = model, moe_blocks(model)
        experts, _, hidden = self.blocks[0].experts.gate_up_proj.shape
        slots, top_k = math.ceil(2 * experts / RANKS), model.config.num_experts_per_tok
        shape = moe.Shape(ranks=RANKS, experts_per_rank=slots, hidden=hidden, top_k=top_k, max_tokens=LENGTH)
        self.exchange = moe.Exchange(rank, shape, store=store, device="cpu", message_bytes=2 * shape.message_bytes)

        # The expert in each slot. Every layer has a placement of its own, as EPLB would make it.
        table = (torch.arange(RANKS * slots) + torch.arange(len(self.blocks))[:, None]) % experts
        self.exchange.set_placement(table, experts=experts)
        self.experts: dict[str, Any] = {}
        for layer, block in enumerate(self.blocks):
            mine = table[layer].view(RANKS, slots)[rank].tolist()
            block.experts = ReplicatedExperts(block.experts, layer, mine, self.exchange, is_new)
            self.experts |= block.experts.by_name

    def pull_experts(self, survivors: list[bytes]) -> int:
        with weights.Receiver(self.experts, survivors, relay=False) as receiver:
            return receiver.pull(1).bytes

    def publish_experts(self) -> bytes:
        self.publisher = weights.Publisher(self.experts)
        self.publisher.publish(1)
        return self.publisher.metadata()

    def connect(self, ranks: list[int]) -> None:
        self.exchange.connect(ranks)

    def step(self, tokens: list[int], dies: bool) -> int | None:
        """None if the step must be repeated."""
        self.blocks[0].experts.dies = dies
        token = next_token(self.model, tokens)
        try:
            self.exchange.check()
        except tensorferry.Error:
            reports = enumerate(self.exchange.ranks())
            lost = [rank for rank, report in reports if report.link and report.state is not moe.RankState.ACTIVE]
            if not lost:
                raise  # Such as an expert with no replica left, which a repeat would not cure.
            self.exchange.disconnect(lost)
            return None
        return token


def serve(pipe: Connection, *arguments: Any) -> None:
    rank = Rank(*arguments)
    while True:
        method, *values = pipe.recv()
        pipe.send(getattr(rank, method)(*values))


class Scheduler:
    """Owns the requests, so that a dead rank's go on elsewhere."""

    def __init__(self, store: str, model: Any) -> None:
        self.store, self.model = store, model
        self.pipes: dict[int, Connection] = {}
        self.publishers: dict[int, bytes] = {}

    def start(self, rank: int, is_new: bool = False) -> None:
        self.pipes[rank], theirs = multiprocessing.Pipe()
        arguments = theirs, rank, self.store, self.model, is_new
        # A forked rank need not load the model again.
        multiprocessing.get_context("fork").Process(target=serve, args=arguments, daemon=True).start()
        theirs.close()

    def call(self, calls: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """A rank that dies gives None."""
        results = dict.fromkeys(calls)
        for rank, call in calls.items():
            self.pipes[rank].send(call)
        for rank in calls:
            try:
                results[rank] = self.pipes[rank].recv()
            except EOFError:
                del self.pipes[rank]
                self.publishers.pop(rank, None)
        return results

    def admit(self, newcomers: list[int]) -> None:
        """Ranks send a newcomer tokens as soon as it is connected, so it must have its experts by now."""
        self.publishers |= self.call(dict.fromkeys(newcomers, ("publish_experts",)))
        self.call({rank: ("connect", list(self.pipes) if rank in newcomers else newcomers) for rank in self.pipes})

    def replace(self, rank: int, pulls: bool) -> None:
        self.start(rank, is_new=True)
        size = self.call({rank: ("pull_experts", list(self.publishers.values()))})[rank] if pulls else 0
        print(f"a new rank {rank} pulled {size} bytes of experts from ranks {sorted(self.publishers)}")
        self.admit([rank])

    def step(self, sequences: list[list[int]], victim: int | None) -> None:
        """Every rank must take part, so one without a request works on a token that nobody reads."""
        waiting = sorted((each for each in sequences if len(each) < LENGTH), key=len)
        work = {rank: waiting.pop(0) if waiting else [0] for rank in self.pipes}
        tokens = self.call({rank: ("step", sequence, rank == victim) for rank, sequence in work.items()})
        for rank, token in tokens.items():
            if token is not None:
                work[rank].append(token)
            else:
                print(f"rank {rank} {'reported the step, which is repeated' if rank in self.pipes else 'died'}")
        if not self.pipes:
            sys.exit("no rank is left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or folder (default: a small Qwen3-MoE, random weights)")
    parser.add_argument("--skip-pull", action="store_true", help="leave the new rank's experts zero, to see it fail")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

    model, tokenizer = load_model(options.model)
    if not moe_blocks(model):
        sys.exit(f"{options.model} has no experts with a gate_up_proj")
    prompts = [tokenizer.encode(text) if tokenizer else list(text.encode()[:4]) for text in PROMPTS]
    expected = [list(prompt) for prompt in prompts]
    for sequence in expected:
        while len(sequence) < LENGTH:
            sequence.append(next_token(model, sequence))

    sequences, step = [list(prompt) for prompt in prompts], 0
    with moe.StoreServer() as store:
        scheduler = Scheduler(store.address, model)
        for rank in range(RANKS):
            scheduler.start(rank)
        scheduler.admit(list(range(RANKS)))
        while min(map(len, sequences)) < LENGTH:
            if step in REPLACEMENTS:
                scheduler.replace(REPLACEMENTS[step], not options.skip_pull)
            scheduler.step(sequences, KILLS.get(step))
            step += 1
    for sequence in sequences:
        print(repr(tokenizer.decode(sequence)) if tokenizer else sequence)
    if sequences != expected:
        sys.exit("the tokens differ")
    print("the tokens are equal")


if __name__ == "__main__":
    main()
