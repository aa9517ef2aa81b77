"""As much of the LeaderWorkerSet controller as the recipes rely on."""

import copy
import os
from pathlib import Path

import yaml

DEEPSEEK = "--model deepseek-ai/DeepSeek-V3 --disk-per-pod 700"


def definition():
    """The project's own, if TEST_LWS_CRD names its file, and otherwise one that takes any fields."""
    if path := os.environ.get("TEST_LWS_CRD"):
        return yaml.safe_load(Path(path).read_text())
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    names = {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"}
    return {
        "metadata": {"name": "leaderworkersets.leaderworkerset.x-k8s.io"},
        "spec": {"group": "leaderworkerset.x-k8s.io", "scope": "Namespaced", "names": names, "versions": [version]},
    }


def pods_of_groups(manifests):
    for groups in (each for each in manifests if each["kind"] == "LeaderWorkerSet"):
        name, group = groups["metadata"]["name"], groups["spec"]["leaderWorkerTemplate"]
        for replica in range(groups["spec"]["replicas"]):
            for index in range(group["size"]):
                pod = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(group["workerTemplate"])}
                pod["metadata"]["name"] = f"{name}-{replica}-{index}"
                pod["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/worker-index"] = str(index)
                added = {"LWS_LEADER_ADDRESS": f"{name}-{replica}.{name}.default", "LWS_WORKER_INDEX": str(index)}
                pod["spec"]["containers"][0]["env"][:0] = [{"name": k, "value": v} for k, v in added.items()]
                yield pod
