"""Refuses a plan that could not be deployed, and says which options to change."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NoReturn

from tensorferry import Error, moe
from tensorferry._recipe.compute_domain import FABRIC_MEMORY_FLAG, MOST_NODES
from tensorferry._recipe.engine_arguments import flags, sglang_flags
from tensorferry._recipe.placement import COLOCATED
from tensorferry._recipe.plan import ENGINES, ROLES, Plan
from tensorferry._recipe.providers import PROVIDERS, takes_whole_nodes
from tensorferry._recipe.shutdown import DRAIN_FLAG, DRAIN_SECONDS
from tensorferry.testing.failure import RunFailed

DEFAULT_MODEL, _MODEL_HEADS = "Qwen/Qwen3-32B", 64
DEFAULT_MODEL_DISK_GIB = 80  # Its weights take 61. The rest is for the compilers' caches and the logs.
_GKE_RULE = "GKE allows RDMA over multi-networking only to a pod that has all its node's GPUs and RDMA NICs"
_ADDRESS_FLAGS = dict.fromkeys(("--port", "--host"), "the router and the probes rely on it")
_OUR_ENGINE_FLAGS = {
    "vllm": {
        "--model": "use --model before the --",
        **dict.fromkeys(("--tensor-parallel-size", "-tp"), "use --gpus-per-worker"),
        **_ADDRESS_FLAGS,
        "--kv-transfer-config": "it differs between prefill and decode",
    },
    "sglang": {
        "--model-path": "use --model before the --",
        **dict.fromkeys(("--tensor-parallel-size", "--tp-size"), "use --gpus-per-worker"),
        **_ADDRESS_FLAGS,
        "--disaggregation-mode": "it differs between prefill and decode",
        "--disaggregation-transfer-backend": "only nixl runs on TensorFerry",
        "--disaggregation-bootstrap-port": "the router relies on it",
    },
}
_WIDE_FLAGS = {
    "vllm": (
        *("--data-parallel-size", "-dp", "--data-parallel-size-local", "-dpl", "--data-parallel-start-rank", "-dpr"),
        *("--data-parallel-address", "-dpa", "--data-parallel-rank", "-dpn", "--nnodes", "-n", "--headless"),
    ),
    "sglang": ("--nnodes", "--node-rank", "--dist-init-addr"),
}
# A worker takes GPUs for the product of these and its tensor-parallel size. Each has a long and a short name.
_GPU_MULTIPLIERS = {
    "vllm": (
        *("--data-parallel-size", "-dp", "--data-parallel-size-local", "-dpl"),
        *("--pipeline-parallel-size", "-pp", "--prefill-context-parallel-size", "-pcp"),
    ),
    "sglang": ("--data-parallel-size", "--dp-size", "--pipeline-parallel-size", "--pp-size"),
}
_NO_FABRIC_MEMORY = FABRIC_MEMORY_FLAG.replace("--", "--no-")


def _refuse(reason: str) -> NoReturn:
    raise RunFailed(reason, status=2)


def _either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def _has_compute_domain(plan: Plan) -> bool:
    return plan.provider == "gb200" and plan.placement != COLOCATED


def _check_choices(plan: Plan) -> None:
    colocated = plan.placement == COLOCATED
    if plan.provider == "nvlink" and not colocated:
        _refuse("nvlink has no network between pods; use --placement colocated, or generic-rdma or tcp")
    if plan.form == "dynamo" and colocated:
        _refuse(
            "Dynamo gives each worker its own pod, so they cannot be co-located; use --form deployments, "
            "or --placement separate or spread on a provider other than nvlink"
        )
    if plan.engine == "sglang" and (colocated or plan.form == "dynamo" or plan.provider == "gb200"):
        _refuse(
            "--engine sglang has only --form deployments with --placement separate or spread, "
            "on a provider other than nvlink and gb200"
        )
    if plan.pair_nics and (colocated or plan.provider != "gke-a4-dranet"):
        _refuse("--pair-nics is for the NICs that gke-a4-dranet claims with --placement separate or spread")


def drain_seconds(words: Sequence[str]) -> int:
    """The user's own, if there is one, since the pod's grace period must follow it."""
    given = [value for _, flag, value in flags(words) if flag == DRAIN_FLAG]
    for value in given:
        if not re.fullmatch(r" *\+?[0-9]{1,9} *", value):
            _refuse(f"vLLM's {DRAIN_FLAG} takes a whole number of seconds, of up to 9 digits, and not {value!r}")
    return int(given[-1]) if given else DRAIN_SECONDS


def _check_engine_arguments(plan: Plan) -> None:
    engine, ours, multipliers = ENGINES[plan.engine], _OUR_ENGINE_FLAGS[plan.engine], _GPU_MULTIPLIERS[plan.engine]
    if plan.nodes:
        ours = ours | dict.fromkeys(_WIDE_FLAGS[plan.engine], "use --nodes-per-worker")
    words, is_vllm = plan.engine_arguments, plan.engine == "vllm"
    given = flags(words) if is_vllm else sglang_flags(words, [*ours, *multipliers])
    example = "--max-model-len" if is_vllm else "--context-length"
    for position, (word, flag, value) in enumerate(given):
        if not word.isprintable() or (position == 0 and not word.startswith("-")):
            _refuse(f"{word!r} is not a flag for {engine}; those come last, as in: -- {example} 8192")
        if flag in ours:
            _refuse(f"the recipe sets {engine}'s {flag} itself: {ours[flag]}")
        if flag == _NO_FABRIC_MEMORY and _has_compute_domain(plan):
            _refuse(f"the KV cache crosses NVLink between nodes only with {FABRIC_MEMORY_FLAG}; leave out {word}")
        if flag in multipliers and not re.fullmatch(r" *\+?0*1 *", value):
            _refuse(
                f"{engine}'s {flag} multiplies the GPUs that a worker needs, but its pod asks only for the "
                "tensor-parallel size; use --gpus-per-worker or --nodes-per-worker for larger workers, "
                "and --replicas for more of them"
            )


def _check_sizes(plan: Plan) -> None:
    node = plan.gpus_per_node
    if node > (most := PROVIDERS[plan.provider].most_gpus):
        _refuse(f"a node of {plan.provider} has at most {most} GPUs; choose --gpus-per-node from 1 to {most}")
    sizes = [size for size in range(1, node + 1) if plan.model != DEFAULT_MODEL or _MODEL_HEADS % size == 0]
    for role, gpus in plan.gpus.items():
        if gpus > node:
            larger = f", or raise --gpus-per-node (up to {most})" if gpus <= most else ""
            _refuse(f"a {role} worker of {gpus} GPUs does not fit a node of {node}; choose {_either(sizes)}{larger}")
        if gpus not in sizes:
            heads = f"the {_MODEL_HEADS} attention heads of {DEFAULT_MODEL}"
            _refuse(f"{gpus} GPUs cannot share {heads}; choose {_either(sizes)}")
    small, large = sorted(plan.gpus.values())
    if large % small:
        suitable = _either(size for size in sizes if large % size == 0)
        _refuse(f"one role's GPUs must be a multiple of the other's; with {large}, choose {suitable}")
    if plan.placement == COLOCATED and plan.colocated_gpus > node:
        workers = " and ".join(f"{plan.colocated_roles.count(role)} {role} of {plan.gpus[role]}" for role in ROLES)
        fitting = [size for size in sizes if size * len(plan.colocated_roles) <= node]
        smaller = f"--gpus-per-worker {_either(fitting)}" if fitting else "fewer workers in a pod"
        apart = "another provider" if plan.provider == "nvlink" else "--placement separate or spread"
        _refuse(
            f"co-located workers ({workers}) need {plan.colocated_gpus} GPUs in one pod, and a node has {node}; "
            f"choose {smaller}, or {apart}"
        )


def _check_wide(plan: Plan) -> None:
    if not PROVIDERS[plan.provider].devices:
        _refuse(f"a worker of several nodes needs RDMA or NVLink between its nodes, which {plan.provider} lacks")
    if plan.form == "dynamo" or plan.placement == COLOCATED:
        _refuse("--nodes-per-worker has only --form deployments with --placement separate or spread")
    if plan.model == DEFAULT_MODEL:
        _refuse(f"{DEFAULT_MODEL} has no experts; give --model, such as deepseek-ai/DeepSeek-V3")
    for role, nodes in plan.nodes.items():
        if plan.gpus[role] != plan.gpus_per_node:
            _refuse("with --nodes-per-worker a worker takes whole nodes; give their size with --gpus-per-node")
        try:
            moe.Shape(ranks=plan.ranks(role), experts_per_rank=1, hidden=8, top_k=1, max_tokens=1)
        except Error as error:
            _refuse(f"a {role} worker of {nodes} nodes has {plan.ranks(role)} ranks, too many for an exchange: {error}")


def _check_whole_nodes(plan: Plan) -> None:
    if takes_whole_nodes(plan.provider, plan.placement) and plan.gpus_per_node not in (4, 8):
        _refuse(f"{_GKE_RULE}; choose --gpus-per-node 8 for A3 Ultra and A4, or 4 for A4X")


def _check_rack(plan: Plan) -> None:
    nodes = sum(plan.replicas[role] * plan.nodes.get(role, 1) for role in ROLES)
    if _has_compute_domain(plan) and nodes > MOST_NODES:
        _refuse(
            f"{nodes} {'nodes' if plan.nodes else 'workers'} do not fit one NVLink domain, which has at most "
            f"{MOST_NODES} nodes with one worker each; choose fewer --replicas, and deploy the rest under "
            "another --name"
        )


def _idle_gpus(plan: Plan) -> list[str]:
    if _has_compute_domain(plan):
        node, reason = PROVIDERS[plan.provider].most_gpus, "a node has one IMEX channel"
    elif takes_whole_nodes(plan.provider, plan.placement):
        node = plan.gpus_per_node
        reason = f"{_GKE_RULE}. Choose --gpus-per-worker {node}, or gke-a4-dranet, where workers share a node"
    else:
        return []
    return [
        f"A {role} worker uses {gpus} of its node's {node} GPUs, and no other worker can join it, since {reason}."
        for role, gpus in plan.gpus.items()
        if gpus < node
    ]


def warnings(plan: Plan) -> list[str]:
    """About a plan that can be deployed. Co-located workers use none of the provider's paths between nodes."""
    provider = PROVIDERS[plan.provider]
    found = [provider.warning] if provider.warning and plan.placement != COLOCATED else []
    if plan.disk_gib is None:
        found.append(
            "No disk is reserved for this model, so a pod is evicted if the download fills its node. "
            "Give --disk-per-pod: the size of the weights in GiB, and 20 more."
        )
    return found + _idle_gpus(plan)


def check(plan: Plan) -> None:
    if plan.nodes:
        _check_wide(plan)
    _check_choices(plan)
    _check_engine_arguments(plan)
    _check_whole_nodes(plan)
    _check_sizes(plan)
    _check_rack(plan)
