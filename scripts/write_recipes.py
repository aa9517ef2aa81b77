"""Writes the Kustomize tree in deploy/ from the source of `tensorferry recipe`. With --check, only compares."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorferry._recipe import render
from tensorferry._recipe.base import base
from tensorferry._recipe.checks import warnings
from tensorferry._recipe.components import ROLE_LABEL, Component, Manifest, Patch, role_of
from tensorferry._recipe.plan import Plan
from tensorferry._recipe.providers import PROVIDERS
from tensorferry._recipe.yaml_text import dump
from tensorferry.cli import recipe

WRITTEN_FOLDERS = ("base", "components", "overlays")
OVERLAYS = {
    **{name: f"--provider {name}" for name in PROVIDERS},
    "gke-a4-dranet-paired": "--provider gke-a4-dranet --pair-nics",
    "gke-a4-dranet-spread": "--provider gke-a4-dranet --placement spread",
    "gke-a4-dranet-dynamo": "--provider gke-a4-dranet --form dynamo",
    "gke-a4-dranet-sglang": "--provider gke-a4-dranet --engine sglang",
    "gke-a4-dranet-wide": "--provider gke-a4-dranet --nodes-per-worker 2 --model deepseek-ai/DeepSeek-V3 "
    "--disk-per-pod 700",
    "gke-a4-colocated": "--provider gke-a4-dranet --placement colocated",
    "gb200-dynamo": "--provider gb200 --form dynamo",
}
_HEADER = "# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.\n"
_API_VERSIONS = {
    "Deployment": "apps/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
}

File = tuple[str, str]


def _plan(arguments: str) -> Plan:
    parser = argparse.ArgumentParser()
    recipe.add_arguments(parser)
    return recipe.plan_from(parser.parse_args(arguments.split()))


def _kustomization(folder: str, comment: str = "", **fields: list[Any]) -> File:
    kind, version = ("Component", "v1alpha1") if folder.startswith("components/") else ("Kustomization", "v1beta1")
    document = {"apiVersion": f"kustomize.config.k8s.io/{version}", "kind": kind}
    return f"{folder}/kustomization.yaml", comment + dump([document | {k: v for k, v in fields.items() if v}])


def _patch_document(patch: Patch) -> Manifest:
    version = _API_VERSIONS.get(patch.kind, "v1")
    return {"apiVersion": version, "kind": patch.kind, "metadata": {"name": "chosen-by-target"}, **patch.body}


def _component_files(component: Component) -> Iterator[File]:
    folder, patches = f"components/{component.name}", []
    for patch in component.patches:
        path = "-".join([*patch.roles, patch.kind.lower()]) + ".yaml"
        target = {"kind": patch.kind, "labelSelector": f"{ROLE_LABEL} in ({','.join(patch.roles)})"}
        patches.append({"path": path, "target": target})
        yield f"{folder}/{path}", dump([_patch_document(patch)])
    if component.resources:
        yield f"{folder}/resources.yaml", dump(component.resources)
    yield _kustomization(folder, resources=["resources.yaml"] if component.resources else [], patches=patches)


def _base_files(plan: Plan) -> Iterator[File]:
    by_file: dict[str, list[Manifest]] = {}
    for manifest in base(plan):
        by_file.setdefault(f"{role_of(manifest)}.yaml", []).append(manifest)
    yield from ((f"base/{name}", dump(manifests)) for name, manifests in by_file.items())
    yield _kustomization("base", resources=[*by_file])


def _overlay_files(name: str, arguments: str) -> Iterator[File]:
    plan, folder = _plan(arguments), f"overlays/{name}"
    notes = (f"The same as: tensorferry recipe {arguments}", *warnings(plan))
    comment = "".join(f"# {note}\n" for note in notes)
    # The base is vLLM's, and Kustomize cannot merge the lists of a custom resource without its schema.
    if plan.engine != "vllm" or plan.form == "dynamo" or plan.nodes:
        yield f"{folder}/resources.yaml", dump(render.manifests(plan))
        yield _kustomization(folder, comment, resources=["resources.yaml"])
        return
    components = render.components(plan)
    for component in components:
        yield from _component_files(component)
    paths = [f"../../components/{component.name}" for component in components]
    yield _kustomization(folder, comment, resources=["../../base"], components=paths)


def files() -> dict[str, str]:
    wanted = {path: _HEADER + text for path, text in _base_files(_plan("--provider tcp"))}
    for name, arguments in OVERLAYS.items():
        for path, text in _overlay_files(name, arguments):
            if wanted.setdefault(path, _HEADER + text) != _HEADER + text:
                sys.exit(f"the overlay {name} needs another {path} than the overlays before it")
    return wanted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).resolve().parents[1] / "deploy")
    arguments = parser.parse_args()
    wanted = {arguments.folder / path: text for path, text in files().items()}
    found = {path: path.read_text() for name in WRITTEN_FOLDERS for path in (arguments.folder / name).rglob("*.yaml")}
    stale = sorted(path for path in wanted | found if wanted.get(path) != found.get(path))
    if arguments.check and stale:
        sys.exit("\n".join(["These differ from their source; run scripts/write_recipes.py:", *map(str, stale)]))
    for path in stale:
        if path in wanted:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()
