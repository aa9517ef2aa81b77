"""Runs Megatron Core's MoEFlexTokenDispatcher over `deep_ep`, forward and backward, against a dense reference.

It is not part of `make test`, and needs no GPU. In an environment with TensorFerry and megatron-core==0.21.0:

    unshare --net sh -c 'ip link set lo up && tensorferry run -- python tests/engines/drive_moe_megatron.py'

The experts are ours. Only one thing is replaced: the probe that Megatron makes with torch.zeros is on the CPU.
"""

import os
import sys

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiling Megatron's small fused functions would take most of the time.

import moe_layer as layer
import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import fused_a2a
from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher


def dispatcher(backend, groups, **more):
    settings = TransformerConfig(
        num_layers=1,
        hidden_size=layer.HIDDEN,
        num_attention_heads=8,
        add_bias_linear=False,
        num_moe_experts=layer.EXPERTS,
        expert_model_parallel_size=layer.RANKS,
        moe_router_topk=layer.TOP_K,
        moe_router_dtype="fp32",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        **more,
    )
    local = [*range(layer.first_expert(), layer.first_expert() + layer.LOCAL_EXPERTS)]
    return MoEFlexTokenDispatcher(layer.LOCAL_EXPERTS, local, settings, groups)


def forward(calls, x, ids, weights):
    """The calls of Megatron's MoELayer. Channels beyond the experts' own make the round trip, and are dropped."""
    gates = torch.zeros(len(x), layer.EXPERTS).scatter(1, ids, weights)
    rows, gates = calls.dispatch_preprocess(x, gates != 0, gates)
    rows, counts, gates = calls.dispatch_postprocess(*calls.token_dispatch(rows, gates))
    parts = enumerate(rows[:, : layer.HIDDEN].split(counts.tolist()), layer.first_expert())
    results = torch.cat([layer.expert(*part) for part in parts]) * gates[:, None]
    results = torch.cat([results.bfloat16(), rows[:, layer.HIDDEN :]], 1)
    return calls.combine_postprocess(calls.token_combine(calls.combine_preprocess(results)))[:, : layer.HIDDEN]


def results_and_gradients(function, batches):
    """All forward passes come first, as in a pipeline, so each handle outlives later dispatches."""
    leaves = [(x.clone().requires_grad_(), ids, weights.clone().requires_grad_()) for x, ids, weights in batches]
    outputs, found = [function(*each) for each in leaves], []
    for output, (x, _, weights) in zip(outputs, leaves, strict=True):
        output.backward(layer.batch(7, len(x)).x.to(output.dtype))
        # One row for all weights, since a single gradient may be close to zero.
        found += [output.detach(), x.grad.float(), weights.grad.view(1, -1) * (weights != 0).view(1, -1)]
    return found


def check(name, calls, batches):
    got = results_and_gradients(lambda *batch: forward(calls, *batch), batches)
    expected = results_and_gradients(lambda x, *rest: layer.dense(x[:, : layer.HIDDEN], *rest), batches)
    layer.report(name, [layer.error(*pair) for pair in zip(got, expected, strict=True)])
    fused_a2a.reset_fused_a2a_buffers()


def drive(rank, address, backend):
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=layer.RANKS)
    groups = ProcessGroupCollection()
    groups.ep = groups.tp_ep = torch.distributed.group.WORLD
    groups.expt_tp, _ = torch.distributed.new_subgroups(1)
    with layer.zeros_on_the_cpu():
        calls = dispatcher(backend, groups)
        if backend == "deepep":  # With V2, Megatron takes each rank's tokens for those of all.
            check(f"{backend}, uneven ranks", calls, [batch for batch, tokens in layer.steps() if all(tokens)])
        # Megatron makes a larger buffer for each, while the handles of the smaller ones await their backward pass.
        growing = [layer.batch(0, 8), layer.batch(1, 32, layer.LOCAL_EXPERTS), layer.batch(2, 200), layer.batch(3, 16)]
        check(f"{backend}, more tokens", calls, growing)
        x, ids, weights = layer.batch(4, 16)
        check(f"{backend}, wider rows", calls, [growing[0], (x.repeat(1, 2), ids, weights)])
        dropping = dispatcher(backend, groups, moe_expert_capacity_factor=1.0)
        check(f"{backend}, dropped choices", dropping, [(x, ids, weights * (weights > 0.9))])


if __name__ == "__main__":
    for chosen in sys.argv[1:] or ("deepep", "deepepv2"):
        layer.on_ranks(drive, chosen)
