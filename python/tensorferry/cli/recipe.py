"""Print Kubernetes manifests that serve a model with separate prefill and decode workers."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable

import tensorferry
from tensorferry._recipe.checks import DEFAULT_MODEL, DEFAULT_MODEL_DISK_GIB, check, drain_seconds, warnings
from tensorferry._recipe.placement import COLOCATED
from tensorferry._recipe.plan import ENGINES, ROLES, Plan
from tensorferry._recipe.providers import PROVIDERS, takes_whole_nodes
from tensorferry._recipe.render import manifests
from tensorferry._recipe.yaml_text import dump
from tensorferry.cli.arguments import count

_MOST_REPLICAS = 1000
_USUAL_GPUS_PER_NODE, _USUAL_GPUS_PER_WORKER = 8, 4
_LONGEST_NAME = 32  # Dynamo's operator allows 45 characters for it and a component's name.
_HOST = r"(?:[a-zA-Z0-9-]+(?:\.[a-zA-Z0-9-]+)+|localhost|[a-zA-Z0-9-]+(?=:)|\[[0-9a-fA-F:]+\])(?::[0-9]+)?"
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_IMAGE = rf"(?:{_HOST}/)?{_WORD}(?:/{_WORD})*(?::\w[\w.-]{{0,127}})?(?:@[a-z0-9]+:[0-9a-f]{{32,}})?"


def _matching(pattern: str, rule: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII) or not text.isprintable():
            raise argparse.ArgumentTypeError(f"{text!r} is not {rule}")
        return text

    return parse


def _name(first: str, first_in_words: str, longest: int) -> Callable[[str], str]:
    rule = f"up to {longest} lower-case letters, digits and inner hyphens, beginning with {first_in_words}"
    return _matching(rf"{first}(?:[a-z0-9-]{{0,{longest - 2}}}[a-z0-9])?", rule)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--provider", required=True, choices=PROVIDERS, metavar="NAME", help=f"one of {', '.join(PROVIDERS)}")
    add(
        "--model",
        type=_matching(r"[^-\s](?:.*\S)?", f"a model's name or path, such as {DEFAULT_MODEL}"),
        default=DEFAULT_MODEL,
        help="a name on Hugging Face or a path in the container (default: %(default)s)",
    )
    add(
        "--image",
        type=_matching(_IMAGE, "an image's name: [HOST/]lower-case-path[:TAG][@DIGEST]"),
        help="the image that you built from deploy/Dockerfile",
    )
    add("--name", type=_name("[a-z]", "a letter", _LONGEST_NAME), default="llm", help="begins each name (default: llm)")
    add("--namespace", type=_name("[a-z0-9]", "a letter or digit", 63), help="(default: kubectl's)")
    gpus, replicas = count(1, 9999), count(1, _MOST_REPLICAS)  # Too many GPUs are refused later, with the choices.
    add(
        "--gpus-per-worker",
        type=gpus,
        metavar="N",
        help="a worker's tensor-parallel size (default: 4, or a whole node for gke-roce)",
    )
    for role in ROLES:
        add(f"--{role}-gpus", type=gpus, metavar="N", help=f"the same for {role} alone")
    add(
        "--nodes-per-worker",
        type=count(1, 9999),
        metavar="N",
        help="spread a MoE model's experts over all GPUs of so many nodes, in place of tensor parallelism",
    )
    for role in ROLES:
        add(f"--{role}-nodes", type=count(1, 9999), metavar="N", help=f"the same for {role} alone")
    add("--replicas", type=replicas, default=1, metavar="N", help="workers of each role (default: 1)")
    for role in ROLES:
        add(f"--{role}-replicas", type=replicas, metavar="N", help=f"the same for {role} alone")
    add("--gpus-per-node", type=gpus, metavar="N", help="what a pod must fit in (default: 8, or 4 for gb200)")
    add(
        "--disk-per-pod",
        type=count(0, 1_000_000),
        metavar="GIB",
        help=f"the node's disk to reserve for the model (default: {DEFAULT_MODEL_DISK_GIB} for the default model)",
    )
    add(
        "--placement",
        choices=("separate", "spread", COLOCATED),
        help="separate: a pod for each worker (the default, except for nvlink); spread: and never both roles on one "
        "node; colocated: both roles in one pod, with CUDA IPC",
    )
    add("--pair-nics", action="store_true", help="on gke-a4-dranet, claim each GPU with a NIC on its PCIe root")
    add("--engine", choices=ENGINES, default="vllm", help="(default: %(default)s)")
    add("--form", choices=("deployments", "dynamo"), default="deployments", help="(default: %(default)s)")
    add("engine_arguments", nargs="*", metavar="-- FLAG", help="more flags for every worker's engine")


def _disk_gib(options: argparse.Namespace) -> int | None:
    if options.disk_per_pod is not None:
        return int(options.disk_per_pod)
    if options.model.startswith(("/", ".")):  # A path, so nothing is downloaded.
        return 0
    return DEFAULT_MODEL_DISK_GIB if options.model == DEFAULT_MODEL else None


def plan_from(options: argparse.Namespace) -> Plan:
    engine = "dynamo" if options.form == "dynamo" else options.engine
    placement = options.placement or (COLOCATED if options.provider == "nvlink" else "separate")
    node = options.gpus_per_node or min(_USUAL_GPUS_PER_NODE, PROVIDERS[options.provider].most_gpus)
    nodes = {role: getattr(options, f"{role}_nodes") or options.nodes_per_worker for role in ROLES}
    is_wide = any(nodes.values())
    usual = node if is_wide or takes_whole_nodes(options.provider, placement) else _USUAL_GPUS_PER_WORKER
    plan = Plan(
        provider=options.provider,
        engine=options.engine,
        form=options.form,
        placement=placement,
        name=options.name,
        namespace=options.namespace,
        model=options.model,
        image=options.image or f"tensorferry-{engine}:{tensorferry.__version__}",
        gpus={role: getattr(options, f"{role}_gpus") or options.gpus_per_worker or usual for role in ROLES},
        nodes={role: given or 1 for role, given in nodes.items() if is_wide},
        replicas={role: getattr(options, f"{role}_replicas") or options.replicas for role in ROLES},
        gpus_per_node=node,
        disk_gib=_disk_gib(options),
        drain_seconds=drain_seconds(options.engine_arguments if options.engine == "vllm" else ()),
        pair_nics=options.pair_nics,
        engine_arguments=options.engine_arguments,
    )
    check(plan)
    return plan


def execute(options: argparse.Namespace) -> None:
    plan = plan_from(options)
    for warning in warnings(plan):
        print(f"# {warning}")
        print(f"tensorferry: {warning}", file=sys.stderr)
    if not options.image:
        print(f"tensorferry: {plan.image} is not published; build deploy/Dockerfile and give --image", file=sys.stderr)
    sys.stdout.write(dump(manifests(plan)))
