"""Recipes as objects, and containers as a kubelet would start them."""

import contextlib
import io
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tensorferry.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
OVERLAYS = sorted(path.name for path in (ROOT / "deploy/overlays").iterdir())
A4 = "--provider gke-a4-dranet"
AKS_TAINT = ("sku", "gpu")


def engine_python(engine):
    """vLLM and SGLang cannot share an environment."""
    variable, packages = {
        "vllm": ("TEST_ENGINE_PYTHON", "vllm, vllm-router and ai-dynamo"),
        "sglang": ("TEST_SGLANG_PYTHON", "sglang and sglang-router"),
    }[engine]
    return os.environ.get(variable) or pytest.skip(f"needs {variable}, a Python with {packages}")


def program(name):
    search_path = os.pathsep.join((str(ROOT / "build/programs/kubernetes/bin"), os.environ["PATH"]))
    return shutil.which(name, path=search_path) or pytest.skip(
        f"needs {name}, which `make test` takes from conda-forge"
    )


def recipe_text(options, *more):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["recipe", *options.split(), *more])
    return output.getvalue()


def recipe(options, *more):
    return list(yaml.safe_load_all(recipe_text(options, *more)))


def refusal(options, *more):
    """What the command says as it refuses bad input."""
    with contextlib.redirect_stderr(io.StringIO()) as said, pytest.raises(SystemExit) as ending:
        recipe_text(options, *more)
    assert ending.value.code == 2
    return said.getvalue()


def overlay_text(name):
    command = [program("kustomize"), "build", ROOT / "deploy/overlays" / name]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def options_of(overlay):
    return re.search(
        "tensorferry recipe (.*)", (ROOT / "deploy/overlays" / overlay / "kustomization.yaml").read_text()
    )[1]


def role_of(manifest):
    return manifest["metadata"]["labels"]["app.kubernetes.io/component"]


def pod_templates(manifests):
    """By role, in any form."""
    templates = {role_of(each): each["spec"]["template"] for each in manifests if each["kind"] == "Deployment"}
    for graph in (each for each in manifests if each["kind"] == "DynamoGraphDeployment"):
        templates |= {component["type"]: component["podTemplate"] for component in graph["spec"]["components"]}
    for groups in (each for each in manifests if each["kind"] == "LeaderWorkerSet"):
        templates[role_of(groups)] = groups["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    return templates


def containers(manifests):
    return [each for template in pod_templates(manifests).values() for each in template["spec"]["containers"]]


def workers(manifests):
    return [each for each in containers(manifests) if "--tensor-parallel-size" in each["args"]]


def is_router(container):
    return any(word.endswith("-pd-disaggregation") for word in container["args"])


def flag(container, name):
    return container["args"][container["args"].index(name) + 1]


def environment(container, namespace="default", addresses="127.0.0.1"):
    fields = {"status.podIP": addresses.split(",")[0], "status.podIPs": addresses, "metadata.namespace": namespace}
    return {
        each["name"]: each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in container.get("env", ())
        if "secretKeyRef" not in each.get("valueFrom", ())
    }


def expanded(container, part, namespace="default"):
    """The command or the args, after Kubernetes has replaced $(NAME) and $$."""
    known = environment(container, namespace)
    return [
        re.sub(r"\$\$|\$\((\w+)\)", lambda match: known.get(match[1], match[0]) if match[1] else "$", word)
        for word in container[part]
    ]


def after_the_shell(container, folder, addresses="127.0.0.1", namespace="default"):
    """The command that the container ends up running, and its variables. The start-up check passes unseen."""
    show = 'printf "%s\\0" "$@"; printf "\\0"; env -0'
    programs = {"tensorferry": f'[ "$1" = doctor ] && exit; shift 2; {show}'}
    programs |= {name: f'set -- {name} "$@"; {show}' for name in ("vllm-router", "python3")}
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    result = subprocess.run(
        expanded(container, "command", namespace) + expanded(container, "args", namespace),
        env={**environment(container, namespace, addresses), "PATH": f"{folder}:{os.defpath}"},
        capture_output=True,
        text=True,
        check=True,
    )
    words, variables = result.stdout.removesuffix("\0").split("\0\0")
    return words.split("\0"), dict(each.split("=", 1) for each in variables.split("\0"))
