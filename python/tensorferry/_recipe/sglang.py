"""The same pods with SGLang's workers and its router in place of vLLM's.

They use IPv4 alone: on :: a worker takes no IPv4, and the router finds no worker by an IPv6 address.
"""

from __future__ import annotations

from tensorferry._recipe import containers, listening
from tensorferry._recipe.components import Component, Manifest, Patch, compose, merge, role_of, with_container
from tensorferry._recipe.plan import Plan
from tensorferry._recipe.yaml_text import argument

_BOOTSTRAP_PORT = 8998
_UNUSED_VARIABLES = ("VLLM_NIXL_SIDE_CHANNEL_HOST", listening.ADDRESSES)


def _worker(plan: Plan, role: str, worker: Manifest) -> Manifest:
    arguments = [
        *("python3", "-m", "sglang.launch_server", "--model-path", argument(plan.model)),
        *("--port", str(containers.HTTP_PORT), "--tensor-parallel-size", str(plan.gpus[role])),
        *("--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"),
        *("--disaggregation-bootstrap-port", str(_BOOTSTRAP_PORT)),
        *map(argument, plan.engine_arguments),
    ]
    variables = [
        containers.from_pod("SGLANG_HOST_IP", "status.podIP"),
        # Otherwise each probe generates a token, which takes longer than the probe waits if a long prompt is running.
        *containers.variables(SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION="false"),
    ]
    command = listening.ipv4_command(listening.script_of(worker["command"]))
    return {**worker, "command": command, "args": arguments, "env": [*worker["env"], *variables]}


def _router(router: Manifest) -> Manifest:
    script = listening.script_of(router["command"]).replace("vllm-router", "python3 -m sglang_router.launch_router")
    arguments = ["--pd-disaggregation" if word == containers.ROUTER_MODE else word for word in router["args"]]
    return {**router, "command": listening.ipv4_command(script), "args": arguments}


def _deployment(plan: Plan, deployment: Manifest) -> Manifest:
    role, template = role_of(deployment), deployment["spec"]["template"]
    (container,) = template["spec"]["containers"]
    container = _router(container) if role == "router" else _worker(plan, role, container)
    container["env"] = [each for each in container["env"] if each["name"] not in _UNUSED_VARIABLES]
    template = with_container(template, container)
    if role == "prefill":  # The router tells decode where to ask for the KV cache.
        template = merge(template, {"metadata": {"annotations": {"sglang.ai/bootstrap-port": str(_BOOTSTRAP_PORT)}}})
    return {**deployment, "spec": {**deployment["spec"], "template": template}}


def in_place_of_vllm(plan: Plan, manifests: list[Manifest]) -> list[Manifest]:
    ipv4 = Patch("Service", ["router"], {"spec": {"ipFamilyPolicy": "SingleStack", "ipFamilies": ["IPv4"]}})
    changed = [_deployment(plan, each) if each["kind"] == "Deployment" else each for each in manifests]
    return compose(changed, [Component("ipv4", patches=[ipv4])])
