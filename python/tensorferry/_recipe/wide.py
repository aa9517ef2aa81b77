"""Wide expert parallelism: a worker is a group of pods, each a whole node, and every GPU is one rank of the exchange.

A LeaderWorkerSet numbers the pods of a group, names its leader to them, and replaces them together.
"""

from __future__ import annotations

from tensorferry._recipe import containers
from tensorferry._recipe.base import manifest
from tensorferry._recipe.components import Manifest, role_of, with_container
from tensorferry._recipe.plan import ROLES, Plan

KIND = "LeaderWorkerSet"
_LEADER, _INDEX = "$(LWS_LEADER_ADDRESS)", "LWS_WORKER_INDEX"
_IS_LEADER = "leaderworkerset.sigs.k8s.io/worker-index=0"
_SGLANG_GROUP_PORT = 20000
_TENSOR_PARALLEL = "--tensor-parallel-size"


def _with_parallelism(arguments: list[str], tensor_parallel: int, flags: list[str]) -> list[str]:
    """The user's own flags stay last, so they can choose another back end."""
    at = arguments.index(_TENSOR_PARALLEL)
    return [*arguments[:at], _TENSOR_PARALLEL, str(tensor_parallel), *flags, *arguments[at + 2 :]]


def _vllm(plan: Plan, role: str, worker: Manifest) -> Manifest:
    """Every pod serves its own ranks, so the router and the probes treat it as any other worker."""
    backend = "deepep_high_throughput" if role == "prefill" else "deepep_low_latency"
    variables = [containers.from_pod("VLLM_HOST_IP", "status.podIP")]
    if plan.provider == "gb200":  # vLLM never lets the high-throughput buffer map other nodes.
        backend = "deepep_v2"
        variables += containers.variables(EP_DISABLE_GIN=1)
    flags = [
        *("--data-parallel-size", str(plan.ranks(role)), "--data-parallel-size-local", str(plan.gpus[role])),
        *("--data-parallel-address", _LEADER, "--data-parallel-hybrid-lb"),
        *("--enable-expert-parallel", "--all2all-backend", backend),
    ]
    shell, option, script, name = worker["command"]
    script += f" --data-parallel-start-rank $$(({_INDEX} * {plan.gpus[role]}))"  # Kubernetes turns $$ into $.
    return {
        **worker,
        "command": [shell, option, script, name],
        "args": _with_parallelism(worker["args"], 1, flags),
        "env": [*worker["env"], *variables],
    }


def _sglang(plan: Plan, role: str, worker: Manifest) -> Manifest:
    ranks = plan.ranks(role)
    flags = [
        *("--attn-dp-size", str(ranks), "--moe-dense-tp-size", "1", "--enable-dp-lm-head"),
        *("--nnodes", str(plan.nodes[role]), "--node-rank", f"$({_INDEX})"),
        *("--dist-init-addr", f"{_LEADER}:{_SGLANG_GROUP_PORT}"),
        *("--moe-a2a-backend", "deepep", "--deepep-mode", "normal" if role == "prefill" else "low_latency"),
    ]
    return {**worker, "args": _with_parallelism(worker["args"], ranks, flags)}


def _groups(plan: Plan, deployment: Manifest) -> Manifest:
    role, spec = role_of(deployment), deployment["spec"]
    (worker,) = spec["template"]["spec"]["containers"]
    worker = (_vllm if plan.engine == "vllm" else _sglang)(plan, role, worker)
    # Gloo would otherwise take the address of the host's name, which may belong to an RDMA network.
    worker["env"] = [*worker["env"], *containers.variables(GLOO_SOCKET_IFNAME="eth0")]
    group = {
        "size": plan.nodes[role],
        "restartPolicy": "RecreateGroupOnPodRestart",  # The engines' own process groups do not survive a lost rank.
        "workerTemplate": with_container(spec["template"], worker),
    }
    groups = {
        "replicas": spec["replicas"],
        "startupPolicy": "LeaderCreated",  # The leader is not ready before all its ranks are.
        "rolloutStrategy": {"type": "RollingUpdate", "rollingUpdateConfiguration": spec["strategy"]["rollingUpdate"]},
        "leaderWorkerTemplate": group,
    }
    return manifest(plan, "leaderworkerset.x-k8s.io/v1", KIND, deployment["metadata"]["name"], role, spec=groups)


def _routing_to_leaders(router: Manifest) -> Manifest:
    """SGLang's other pods answer the probes and nothing else."""
    template = router["spec"]["template"]
    (container,) = template["spec"]["containers"]
    selectors = [f"--{role}-selector" for role in ROLES]
    arguments = [each for word in container["args"] for each in ([word, _IS_LEADER] if word in selectors else [word])]
    return {
        **router,
        "spec": {**router["spec"], "template": with_container(template, {**container, "args": arguments})},
    }


def as_groups(plan: Plan, manifests: list[Manifest]) -> list[Manifest]:
    def changed(each: Manifest) -> Manifest:
        if each["kind"] != "Deployment":
            return each
        if role_of(each) in ROLES:
            return _groups(plan, each)
        return _routing_to_leaders(each) if plan.engine == "sglang" else each

    return [changed(each) for each in manifests]
