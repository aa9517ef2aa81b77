"""The same worker pods as components of a DynamoGraphDeployment, whose frontend takes the router's place."""

from __future__ import annotations

from tensorferry._recipe import containers, listening, shutdown
from tensorferry._recipe.base import WORKER, manifest, role_binding
from tensorferry._recipe.components import Manifest, merge, role_of
from tensorferry._recipe.plan import ROLES, Plan
from tensorferry._recipe.yaml_text import Quoted, argument

_VERSION = "1.6.1"  # The operator would otherwise take it from the image's tag.
_OPERATORS_OWN = ("ports", "startupProbe", "readinessProbe", "livenessProbe")
_AS_THE_ROUTER = ("nodeSelector", "tolerations", "terminationGracePeriodSeconds")
_KINDS_THAT_STAY = ("ResourceClaimTemplate", "ComputeDomain")
# Dynamo would prefer any IPv4 address, and on an IPv6 cluster a pod may have one that no other pod can reach.
_OWN_ADDRESS = [
    containers.from_pod(name, "status.podIP")
    for name in ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")
]


def _component(role: str, replicas: int, template: Manifest, **fields: str) -> Manifest:
    fields["runtimeVersionOverride"] = _VERSION
    return {"name": role, "type": role, "replicas": replicas, **fields, "podTemplate": template}


def _frontend(plan: Plan, router: Manifest) -> Manifest:
    """It runs on the nodes where the router would, and has as long to end."""
    pod = {key: value for key, value in router["spec"]["template"]["spec"].items() if key in _AS_THE_ROUTER}
    drain = containers.variables(DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS=plan.drain_seconds)  # Its default is 5.
    bind = containers.from_pod("TENSORFERRY_BIND", "status.podIP")  # Workers read the media that it decodes.
    main = {
        "name": containers.MAIN,
        "image": Quoted(plan.image),
        "command": listening.command(f'exec tensorferry run -- "$@" --http-host {listening.ANY}'),
        "args": ["python3", "-m", "dynamo.frontend", "--http-port", str(containers.HTTP_PORT)],
        "env": [containers.POD_ADDRESSES, *_OWN_ADDRESS, bind, *drain, *containers.MODEL_VARIABLES],
        "lifecycle": shutdown.delay(shutdown.ROUTER_DELAY),
        "securityContext": containers.UNPRIVILEGED,
        "volumeMounts": [containers.MODEL_MOUNT],
    }
    return _component("frontend", 1, {"spec": {"containers": [main], "volumes": [containers.MODEL_VOLUME], **pod}})


def _workers(plan: Plan, deployment: Manifest) -> Manifest:
    role, spec = role_of(deployment), deployment["spec"]
    engine = ["python3", "-m", "dynamo.vllm", "--model", argument(plan.model), "--disaggregation-mode", role]
    (worker,) = spec["template"]["spec"]["containers"]
    # The only HTTP server of this worker is the one for the probes.
    script = listening.script_of(worker["command"]).removesuffix(containers.HOST_FLAG)
    # It withdraws itself on SIGTERM, so it needs no delay. It then serves for just this long, and aborts what is left.
    drain = containers.variables(DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS=plan.drain_seconds)
    main = {
        "name": containers.MAIN,
        "command": listening.command(f"export DYN_SYSTEM_HOST={listening.ANY}; {script}"),
        "args": [*engine, *containers.engine_flags_of(worker)],
        "env": [*_OWN_ADDRESS, *drain],
        "lifecycle": None,
        "volumeMounts": [containers.MODEL_MOUNT],
        **dict.fromkeys(_OPERATORS_OWN),
    }
    rollout = {
        "nvidia.com/deployment-rolling-update-max-surge": str(spec["strategy"]["rollingUpdate"]["maxSurge"]),
        "nvidia.com/deployment-rolling-update-max-unavailable": "1",
    }
    # Dynamo's workers announce themselves through the Kubernetes API, so they keep their token.
    pod = {"automountServiceAccountToken": None, "containers": [main], "volumes": [containers.MODEL_VOLUME]}
    template = merge(spec["template"], {"metadata": {"annotations": rollout}, "spec": pod})
    return _component(role, spec["replicas"], template, sharedMemorySize=containers.SHARED_MEMORY)


def as_graph(plan: Plan, manifests: list[Manifest]) -> list[Manifest]:
    workers = [_workers(plan, each) for each in manifests if role_of(each) in ROLES]
    (router,) = (each for each in manifests if (each["kind"], role_of(each)) == ("Deployment", "router"))
    spec = {"backendFramework": "vllm", "components": [_frontend(plan, router), *workers]}
    graph = manifest(plan, "nvidia.com/v1beta1", "DynamoGraphDeployment", plan.name, spec=spec)
    staying = [each for each in manifests if each["kind"] in _KINDS_THAT_STAY or role_of(each) == WORKER]
    # The operator makes this Role, which follows Dynamo's needs, but binds only its own account to it.
    discovery = role_binding(plan, WORKER, f"{plan.name}-k8s-service-discovery-role")
    return [*staying, discovery, graph]
