"""The containers of a worker and of the router."""

from __future__ import annotations

import json

from tensorferry._recipe import listening, shutdown
from tensorferry._recipe.components import Manifest
from tensorferry._recipe.plan import Plan
from tensorferry._recipe.yaml_text import Quoted, argument

MAIN = "main"  # Dynamo requires this name.
HTTP_PORT = 8000
METRICS_PORT = 19090
ROUTER_METRICS_PORT = 29000
START_SECONDS = 3600  # A first start downloads the model.
MODEL_VOLUME = {"name": "models", "emptyDir": {}}
SHARED_MEMORY = "16Gi"
WORKER_VOLUMES = [MODEL_VOLUME, {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": SHARED_MEMORY}}]
MODEL_MOUNT = {"name": "models", "mountPath": "/models"}
MODEL_VARIABLES = [
    {"name": "HF_HOME", "value": "/models"},
    {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf-token", "key": "HF_TOKEN", "optional": True}}},
]
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
ROUTER_MODE = "--vllm-pd-disaggregation"
HOST_FLAG = f" --host {listening.ANY}"


def variables(**values: object) -> list[Manifest]:
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def from_pod(name: str, field: str) -> Manifest:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}


POD_ADDRESSES = from_pod(listening.ADDRESSES, "status.podIPs")


def main_patch(**fields: object) -> list[Manifest]:
    return [{"name": MAIN, **fields}]


def engine_command(first: str = "") -> list[str]:
    return listening.command(f'{first}exec tensorferry run -- "$@"{HOST_FLAG}')


def launcher(requirement: str, first: str = "") -> list[str]:
    """Checks the path in the engine's own container, at each start."""
    return engine_command(f"{first}tensorferry doctor --require {requirement} && ")


def _engine_flags(plan: Plan, role: str) -> list[str]:
    connector = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        "kv_load_failure_policy": "fail",  # Recomputing would hide a broken path.
    }
    return [
        *("--tensor-parallel-size", str(plan.gpus[role])),
        *("--kv-transfer-config", json.dumps(connector, separators=(",", ":"))),
        *map(argument, plan.engine_arguments),
    ]


def engine_flags_of(container: Manifest) -> list[str]:
    """Those that every launcher of vLLM takes, with any that a component has added."""
    arguments: list[str] = container["args"]
    return arguments[arguments.index("--tensor-parallel-size") :]


def _probe(port: int, failures: int, path: str = "/health") -> Manifest:
    request = {"path": path, "port": port}
    return {"httpGet": request, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": failures}


def _requests(plan: Plan, role: str) -> dict[str, str]:
    disk = {"ephemeral-storage": f"{plan.disk_gib}Gi"} if plan.disk_gib else {}
    return {"cpu": str(4 * plan.gpus[role]), "memory": f"{32 * plan.gpus[role]}Gi", **disk}


def worker(plan: Plan, role: str, port: int = HTTP_PORT) -> Manifest:
    """It has no GPU yet, and uses TCP, until components say otherwise."""
    return {
        "name": MAIN,
        "image": Quoted(plan.image),
        "command": launcher("tcp"),
        "args": [
            *("vllm", "serve", argument(plan.model), "--port", str(port)),
            *(shutdown.DRAIN_FLAG, str(plan.drain_seconds)),
            *_engine_flags(plan, role),
        ],
        "env": [
            *variables(TENSORFERRY_PATHS="local,tcp", TENSORFERRY_STRICT="true", TENSORFERRY_METRICS_PORT=METRICS_PORT),
            from_pod("TENSORFERRY_BIND", "status.podIP"),
            from_pod("VLLM_NIXL_SIDE_CHANNEL_HOST", "status.podIP"),
            POD_ADDRESSES,
            *MODEL_VARIABLES,
        ],
        "ports": [{"name": "http", "containerPort": port}, {"name": "tensorferry", "containerPort": METRICS_PORT}],
        "resources": {"requests": _requests(plan, role)},
        "securityContext": UNPRIVILEGED,
        "volumeMounts": [MODEL_MOUNT, {"name": "shm", "mountPath": "/dev/shm"}],
        "startupProbe": _probe(port, START_SECONDS // 10),
        "readinessProbe": _probe(port, 1),
        "livenessProbe": {**_probe(port, 6), "terminationGracePeriodSeconds": shutdown.HUNG_SECONDS},
        "lifecycle": shutdown.delay(shutdown.WORKER_DELAY),
        "terminationMessagePolicy": "FallbackToLogsOnError",  # So `kubectl describe` shows why the check failed.
    }


def router(plan: Plan, where_workers_are: list[str]) -> Manifest:
    return {
        "name": "router",
        "image": Quoted(plan.image),
        "command": listening.command(f'exec vllm-router "$@"{HOST_FLAG} --prometheus-host {listening.ANY}'),
        "args": [
            *("--port", str(HTTP_PORT), "--prometheus-port", str(ROUTER_METRICS_PORT)),
            *("--worker-startup-timeout-secs", str(START_SECONDS), "--worker-startup-check-interval", "5"),
            ROUTER_MODE,
            *where_workers_are,
        ],
        "env": [POD_ADDRESSES],
        "ports": [
            {"name": "http", "containerPort": HTTP_PORT},
            {"name": "router-metrics", "containerPort": ROUTER_METRICS_PORT},
        ],
        "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
        "securityContext": UNPRIVILEGED,
        "readinessProbe": _probe(HTTP_PORT, 3, "/readiness"),
        "lifecycle": shutdown.delay(shutdown.ROUTER_DELAY),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
