"""Kustomize's components, and as much of its merging as ours need, so that the command works without it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Manifest = dict[str, Any]

ROLE_LABEL = "app.kubernetes.io/component"
DELETE: Manifest = {"$patch": "delete"}
_MERGED_BY_NAME = {"containers", "env", "resourceClaims"}


@dataclass(frozen=True)
class Patch:
    """A strategic merge patch for the objects of a kind that have one of the roles."""

    kind: str
    roles: Sequence[str]
    body: Manifest

    def applies_to(self, manifest: Manifest) -> bool:
        return manifest["kind"] == self.kind and role_of(manifest) in self.roles


@dataclass(frozen=True)
class Component:
    name: str
    resources: Sequence[Manifest] = ()
    patches: Sequence[Patch] = ()


def role_of(manifest: Manifest) -> str:
    return str(manifest["metadata"]["labels"].get(ROLE_LABEL, ""))


def with_container(template: Manifest, container: Manifest) -> Manifest:
    """Unlike a merge, this keeps nothing of the pod template's own container."""
    return {**template, "spec": {**template["spec"], "containers": [container]}}


def pod_patch(roles: Sequence[str], *, annotations: dict[str, str] | None = None, **spec: Any) -> Patch:
    metadata = {"metadata": {"annotations": annotations}} if annotations else {}
    return Patch("Deployment", roles, {"spec": {"template": {**metadata, "spec": spec}}})


def merge(original: Any, change: Any, key: str = "") -> Any:
    """None removes a key. Lists are replaced, unless Kubernetes merges them by name."""
    if isinstance(change, dict):
        merged = dict(original or {})
        for name, value in change.items():
            if value is None:
                merged.pop(name, None)
            else:
                merged[name] = merge(merged.get(name), value, name)
        return merged
    if key in _MERGED_BY_NAME:
        by_name = {item["name"]: item for item in original or ()}
        return list(merge(by_name, {item["name"]: item for item in change}).values())
    return change


def compose(base: Iterable[Manifest], components: Iterable[Component]) -> list[Manifest]:
    manifests = list(base)
    for component in components:
        manifests = [*component.resources, *manifests]  # Claim templates come before the pods that use them.
        for patch in component.patches:
            if patch.body == DELETE:
                manifests = [each for each in manifests if not patch.applies_to(each)]
            else:
                manifests = [merge(each, patch.body) if patch.applies_to(each) else each for each in manifests]
    return manifests
