"""What `tensorferry recipe` prints and refuses, and that deploy/ says the same."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes import (
    A4,
    OVERLAYS,
    ROOT,
    containers,
    environment,
    expanded,
    flag,
    options_of,
    overlay_text,
    pod_templates,
    recipe,
    recipe_text,
    refusal,
    role_of,
    workers,
)

RDMA_PROVIDERS = ["gke-a4-dranet", "gke-roce", "aws-efa", "aks-ib", "nebius-ib", "nscale-ib", "generic-rdma"]


def write_recipes(*arguments):
    command = [sys.executable, ROOT / "scripts/write_recipes.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_deploy_is_up_to_date():
    result = write_recipes("--check")
    assert result.returncode == 0, result.stderr


def test_changed_missing_and_stray_files_in_deploy_are_found_and_mended(tmp_path):
    copy = shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    changed, missing, stray = (
        copy / "base/decode.yaml",
        copy / "overlays/tcp/kustomization.yaml",
        copy / "base/old.yaml",
    )
    changed.write_text(changed.read_text().replace("maxSurge: 0", "maxSurge: 1"))
    missing.rename(stray)
    by_hand = copy / "grafana/by-hand.yaml"
    by_hand.parent.mkdir(exist_ok=True)
    by_hand.write_text("kept")
    result = write_recipes("--check", copy)
    assert (result.returncode, result.stderr.splitlines()[1:]) == (1, [str(changed), str(stray), str(missing)])
    assert [write_recipes(*flags, copy).returncode for flags in ([], ["--check"])] == [0, 0]
    assert by_hand.read_text() == "kept"


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_kustomize_builds_what_the_command_prints(overlay):
    def in_order(manifests):
        for container in containers(manifests):
            container.get("env", []).sort(key=lambda variable: variable["name"])
        return {(each["kind"], each["metadata"]["name"]): each for each in manifests}

    assert in_order(list(yaml.safe_load_all(overlay_text(overlay)))) == in_order(recipe(options_of(overlay)))


def test_the_command_needs_no_checkout_and_no_other_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    command = [sys.executable, "-m", "tensorferry", "recipe", *A4.split(), "--gpus-per-worker", "4"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == recipe_text(A4)
    assert "give --image" in result.stderr


@pytest.mark.parametrize("form", ["deployments", "dynamo"])
def test_every_count_and_name_follows_the_options(form):
    sizes = "--gpus-per-worker 2 --decode-gpus 8 --replicas 3 --prefill-replicas 5"
    manifests = recipe(f"{A4} {sizes} --form {form} --name chat --namespace ml --image example.com:5000/a/b:1")
    assert {each["metadata"]["namespace"] for each in manifests} == {"ml"}
    assert {each["metadata"]["name"].split("-")[0] for each in manifests} == {"chat"}
    assert {each["image"] for each in containers(manifests)} == {"example.com:5000/a/b:1"}
    claims = {each["metadata"]["name"]: each["spec"]["spec"] for each in manifests if "Claim" in each["kind"]}
    if form == "dynamo":
        replicas = {each["type"]: each["replicas"] for each in manifests[-1]["spec"]["components"]}
    else:
        replicas = {role_of(each): each["spec"]["replicas"] for each in manifests if each["kind"] == "Deployment"}
    assert (replicas["prefill"], replicas["decode"]) == (5, 3)
    for role, gpus, kv_role in (("prefill", 2, "kv_producer"), ("decode", 8, "kv_consumer")):
        pod = pod_templates(manifests)[role]["spec"]
        (main,) = pod["containers"]
        assert flag(main, "--tensor-parallel-size") == main["resources"]["limits"]["nvidia.com/gpu"] == str(gpus)
        assert json.loads(flag(main, "--kv-transfer-config"))["kv_role"] == kv_role
        assert pod["resourceClaims"][0]["resourceClaimTemplateName"] == f"chat-rdma-{gpus}"
        assert claims[f"chat-rdma-{gpus}"]["devices"]["requests"][0]["exactly"]["count"] == gpus


@pytest.mark.parametrize("image", ["engine:0.1.0", "engine:latest"])
def test_the_dynamo_form_keeps_the_rules_of_the_operators_webhook(image):
    graph = recipe(f"{A4} --form dynamo --image {image} --name {'n' * 32}")[-1]
    assert [component["type"] for component in graph["spec"]["components"]] == ["frontend", "prefill", "decode"]
    for component in graph["spec"]["components"]:
        assert len(graph["metadata"]["name"] + component["name"]) <= 45  # The limit under Grove, the tightest.
        assert component["runtimeVersionOverride"] == "1.6.1"  # The tag is not Dynamo's version.
        (main,) = component["podTemplate"]["spec"]["containers"]
        assert (main["name"], main["image"]) == ("main", image)
        assert main["command"]  # Required with elastic expert parallelism.


@pytest.mark.parametrize(
    ("provider", "nics"),
    [
        ("aws-efa", {"vpc.amazonaws.com/efa": "8"}),
        ("generic-rdma", {"rdma/ib": "2"}),
        ("aks-ib", {"rdma/shared_ib": "1"}),
        ("nebius-ib", {"rdma/ib": "1"}),
        ("tcp", {}),
    ],
)
def test_a_worker_of_two_gpus_asks_for_its_share_of_the_nics(provider, nics):
    limits = [each["resources"]["limits"] for each in workers(recipe(f"--provider {provider} --gpus-per-worker 2"))]
    assert limits == [{"nvidia.com/gpu": "2", **nics}] * 2


@pytest.mark.parametrize("form", ["deployments", "dynamo"])
@pytest.mark.parametrize(
    ("options", "node", "sizes", "warned"),
    [
        ("", 8, ["8", "8"], []),
        ("--prefill-gpus 2", 8, ["2", "8"], ["prefill"]),
        ("--gpus-per-worker 4 --placement spread", 8, ["4", "4"], ["prefill", "decode"]),
        ("--gpus-per-node 4", 4, ["4", "4"], []),
    ],
)
def test_a_gke_roce_worker_takes_every_gpu_and_nic_of_its_node(options, node, sizes, warned, form, capsys):
    manifests = recipe(f"--provider gke-roce {options} --form {form}")
    networks = [f"rdma-{index}" for index in range(node)]
    nics = {f"networking.gke.io.networks/{name}{part}": "1" for name in networks for part in ("", ".IP")}
    assert [flag(each, "--tensor-parallel-size") for each in workers(manifests)] == sizes
    assert [each["resources"]["limits"] for each in workers(manifests)] == [{"nvidia.com/gpu": str(node), **nics}] * 2
    for role in ("prefill", "decode"):
        interfaces = pod_templates(manifests)[role]["metadata"]["annotations"]["networking.gke.io/interfaces"]
        assert [each["network"] for each in json.loads(interfaces)] == ["default", *networks]
    assert re.findall(r"A (\w+) worker uses .* GKE allows .* --gpus-per-worker 8", capsys.readouterr().err) == warned


def test_colocated_workers_on_gke_roce_use_no_rdma_and_so_share_a_node(capsys):
    manifests = recipe("--provider gke-roce --placement colocated")
    assert [flag(each, "--tensor-parallel-size") for each in workers(manifests)] == ["4", "4"]
    assert "GKE allows" not in capsys.readouterr().err


@pytest.mark.parametrize("shape", ["", "--form dynamo", "--placement colocated"])
@pytest.mark.parametrize(
    ("options", "disk", "warned"),
    [
        ("", ["80Gi"], False),
        ("--disk-per-pod 0", [], False),
        ("--model a/b --disk-per-pod 700", ["700Gi"], False),
        ("--model /weights", [], False),
        ("--model a/b", [], True),
    ],
)
def test_each_pod_reserves_disk_for_one_copy_of_the_model(shape, options, disk, warned, capsys):
    for role, template in pod_templates(recipe(f"--provider gke-roce {shape} {options}")).items():
        requests = [each.get("resources", {}).get("requests", {}) for each in template["spec"]["containers"]]
        reserved = [each["ephemeral-storage"] for each in requests if "ephemeral-storage" in each]
        assert reserved == ([] if role in ("router", "frontend") else disk)
    assert ("Give --disk-per-pod" in capsys.readouterr().err) == warned


def delay_of(container):
    program, seconds = container["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep"
    return int(seconds)


@pytest.mark.parametrize("overlay", ["tcp", "gke-roce", "gb200", "nvlink", "gb200-dynamo"])
@pytest.mark.parametrize(("flags", "drain"), [("", 120), ("-- --shutdown-timeout 5 --shutdown_time=900", 900)])
def test_pods_have_time_to_start_and_to_finish_their_requests(overlay, flags, drain):
    manifests = recipe(f"{options_of(overlay)} {flags}")
    (entrance,) = (each for each in containers(manifests) if each not in workers(manifests))
    longest = max(delay_of(each) for each in containers(manifests) if "lifecycle" in each) + drain
    for template in pod_templates(manifests).values():
        assert template["spec"]["terminationGracePeriodSeconds"] > longest
    if "dynamo" in overlay:
        assert environment(entrance)["DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS"] == str(drain)
        serving = [environment(each)["DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS"] for each in workers(manifests)]
        assert serving == [str(drain)] * 2
        return
    deadline = min(each["spec"]["progressDeadlineSeconds"] for each in manifests if each["kind"] == "Deployment")
    for worker in workers(manifests):
        assert 0 < delay_of(entrance) < delay_of(worker)
        assert flag(worker, "--shutdown-timeout") == str(drain)
        start = worker["startupProbe"]["periodSeconds"] * worker["startupProbe"]["failureThreshold"]
        assert deadline > longest + 3600 + start


@pytest.mark.parametrize("form", ["deployments", "dynamo"])
@pytest.mark.parametrize("provider", RDMA_PROVIDERS)
def test_rdma_workers_have_two_capabilities_and_no_way_to_tcp(provider, form):
    text = recipe_text(f"--provider {provider} --form {form}")
    assert not any(word in text for word in ("privileged", "hostPath", "hostPID", "hostIPC", "hostNetwork"))
    assert text.startswith("# Experimental") == (provider == "aws-efa")
    check, paths = ("libfabric", "local,libfabric") if provider == "aws-efa" else ("rdma", "local,ucx")
    prefill, decode = workers(list(yaml.safe_load_all(text)))
    for worker in (prefill, decode):
        assert worker["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK", "SYS_RESOURCE"]}
        assert f"doctor --require {check} &&" in worker["command"][2]
        assert environment(worker).items() >= {"TENSORFERRY_PATHS": paths, "TENSORFERRY_STRICT": "true"}.items()
        assert environment(worker).get("FI_PROVIDER") == ("efa" if provider == "aws-efa" else None)


@pytest.mark.parametrize("provider", ["tcp", "gke-roce", "aws-efa"])
def test_sglangs_workers_get_the_devices_and_the_check_of_vllms(provider):
    text = recipe_text(f"--provider {provider} --engine sglang --decode-gpus 2 -- --context-length 8192")
    assert "vllm" not in text.lower()
    manifests, usual = list(yaml.safe_load_all(text)), workers(recipe(f"--provider {provider} --decode-gpus 2"))
    for role, worker, vllm in zip(("prefill", "decode"), workers(manifests), usual, strict=True):
        assert (flag(worker, "--disaggregation-mode"), worker["args"][-2:]) == (role, ["--context-length", "8192"])
        assert flag(worker, "--tensor-parallel-size") == flag(vllm, "--tensor-parallel-size")
        assert all(worker[key] == vllm[key] for key in ("resources", "securityContext"))
        assert worker["command"][2].partition("; ")[2] == vllm["command"][2].partition("esac; ")[2]
        assert environment(worker)["TENSORFERRY_PATHS"] == environment(vllm)["TENSORFERRY_PATHS"]
    announced = pod_templates(manifests)["prefill"]["metadata"]["annotations"]["sglang.ai/bootstrap-port"]
    assert announced == flag(workers(manifests)[0], "--disaggregation-bootstrap-port")


@pytest.mark.parametrize("form", ["deployments", "dynamo"])
def test_gb200_workers_claim_the_domains_channel_and_allocate_fabric_memory(form):
    manifests = recipe(f"--provider gb200 --form {form} --name chat --namespace ml -- --max-model-len 8192")
    (domain,) = (each for each in manifests if each["kind"] == "ComputeDomain")
    assert (domain["metadata"]["name"], domain["metadata"]["namespace"]) == ("chat", "ml")
    template = domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
    assert template.startswith("chat-")
    for role in ("prefill", "decode"):
        pod = pod_templates(manifests)[role]["spec"]
        (claim,), (main,) = pod["resourceClaims"], pod["containers"]
        assert claim["resourceClaimTemplateName"] == template
        assert main["resources"]["claims"] == [{"name": claim["name"]}]
        assert main["resources"]["limits"] == {"nvidia.com/gpu": "4"}
        assert main["args"][-3:] == ["--enable-cumem-allocator", "--max-model-len", "8192"]
        assert "doctor --require nvlink_fabric &&" in main["command"][2]
        assert environment(main)["TENSORFERRY_PATHS"] == "local,nvlink_fabric"
        assert main["securityContext"]["capabilities"] == {"drop": ["ALL"]}


@pytest.mark.parametrize(
    ("options", "roles"),
    [
        ("--replicas 9", []),
        ("--prefill-gpus 2", ["prefill"]),
        ("--gpus-per-worker 1 --placement spread", ["prefill", "decode"]),
        ("--gpus-per-worker 1 --placement colocated --replicas 19", []),
    ],
)
def test_gb200_workers_that_leave_gpus_idle_are_warned_of(options, roles, capsys):
    recipe_text(f"--provider gb200 {options}")
    assert re.findall(r"A (\w+) worker uses \d of its node's 4 GPUs", capsys.readouterr().err) == roles


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_port_that_is_scraped_is_the_one_that_serves_metrics(overlay):
    templates = pod_templates(recipe(options_of(overlay)))
    templates.pop("frontend", None)
    for role, template in templates.items():
        first = template["spec"]["containers"][0]
        port = flag(first, "--prometheus-port") if role == "router" else environment(first)["TENSORFERRY_METRICS_PORT"]
        assert template["metadata"]["annotations"]["prometheus.io/scrape"] == "true"
        assert template["metadata"]["annotations"]["prometheus.io/port"] == port


def test_colocated_workers_compute_on_their_own_gpus_and_see_the_others():
    manifests = recipe("--provider nvlink --prefill-gpus 2 --decode-gpus 4 --prefill-replicas 6 --decode-replicas 3")
    (deployment,) = (each for each in manifests if each["kind"] == "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    assert (deployment["spec"]["replicas"], pod["shareProcessNamespace"]) == (3, True)
    assert pod["resourceClaims"] == [{"name": "devices", "resourceClaimTemplateName": "llm-gpu-8"}]
    *engines, router = pod["containers"]
    assert [each["resources"]["claims"] for each in engines] == [[{"name": "devices"}]] * 3
    visible = [environment(each)["CUDA_VISIBLE_DEVICES"] for each in engines]
    assert visible == ["0,1,2,3,4,5,6,7", "2,3,4,5,6,7,0,1", "4,5,6,7,0,1,2,3"]
    ports = [flag(each, "--port") for each in pod["containers"]]
    assert len({*ports, *(environment(each)["VLLM_NIXL_SIDE_CHANNEL_PORT"] for each in engines)}) == 7
    routes = "--prefill http://127.0.0.1:{} --prefill http://127.0.0.1:{} --decode http://127.0.0.1:{}".format(*ports)
    assert " ".join(router["args"]).endswith(routes)


WORDS = st.lists(st.sampled_from([*"a1 '\"\\#:,{}[]&*!|>%@`;$é😀", "$(HF_HOME)", "$$", "null", ": ", " #"]), min_size=1)


@settings(max_examples=25)
@given(WORDS.map("".join).filter(lambda text: text == text.strip()), st.sampled_from(["deployments", "dynamo"]))
def test_any_model_name_and_engine_flag_stays_one_quoted_value(model, form):
    text = recipe_text(f"--provider tcp --form {form} --image a/b:1", f"--model={model}", "--", "--revision", model)
    for worker in workers(list(yaml.safe_load_all(text))):
        words = expanded(worker, "args")
        assert [words[words.index("--model" if form == "dynamo" else "serve") + 1], words[-1]] == [model, model]
    quoted = [token.value for token in yaml.scan(text) if getattr(token, "style", None) == '"']
    assert quoted.count(model.replace("$", "$$")) >= 4
    assert quoted.count("a/b:1") == 3


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--provider gke", "invalid choice: 'gke' (choose from"),
        ("--gpus-per-worker 16", "prefill worker of 16 GPUs does not fit a node of 8; choose 1, 2, 4 or 8\n"),
        ("--provider tcp --decode-gpus 16", "choose 1, 2, 4 or 8, or raise --gpus-per-node (up to 32)"),
        ("--gpus-per-node 16", "a node of gke-a4-dranet has at most 8 GPUs"),
        ("--gpus-per-worker 3", "64 attention heads of Qwen/Qwen3-32B; choose 1, 2, 4 or 8"),
        ("--model a/b --prefill-gpus 6", "a multiple of the other's; with 6, choose 1, 2, 3 or 6"),
        ("--gpus-per-worker 0", "'0' is not a whole number from 1"),
        ("--replicas 1.5", "'1.5' is not a whole number from 1 to 1000"),
        (
            "--placement colocated --gpus-per-worker 8",
            "need 16 GPUs in one pod, and a node has 8; choose --gpus-per-worker 1, 2 or 4, or --placement",
        ),
        ("--provider nvlink --prefill-replicas 2", "(2 prefill of 4 and 1 decode of 4) need 12 GPUs"),
        ("--provider nvlink --prefill-replicas 9", "choose fewer workers in a pod, or another provider"),
        ("--provider nvlink --placement spread", "use --placement colocated"),
        ("--provider gb200 --decode-gpus 8", "decode worker of 8 GPUs does not fit a node of 4; choose 1, 2 or 4\n"),
        ("--provider gb200 --gpus-per-node 8", "a node of gb200 has at most 4 GPUs"),
        ("--provider gb200 --placement colocated", "and a node has 4; choose --gpus-per-worker 1 or 2, or --placement"),
        ("--provider gb200 --prefill-replicas 18", "19 workers do not fit one NVLink domain"),
        ("--provider gb200 -- --no-enable-cumem", "only with --enable-cumem-allocator; leave out --no-enable-cumem"),
        ("--provider gke-roce --gpus-per-node 2", "all its node's GPUs and RDMA NICs; choose --gpus-per-node 8"),
        ("--disk-per-pod 80Gi", "'80Gi' is not a whole number from 0"),
        ("-- --shutdown-timeout 2m", "--shutdown-timeout takes a whole number of seconds"),
        ("-- --shutdown-timeout", "and not ''"),
        ("--placement colocated --form dynamo", "use --form deployments"),
        ("--provider tcp --pair-nics", "--pair-nics is for the NICs that gke-a4-dranet claims"),
        ("--placement colocated --pair-nics", "with --placement separate or spread"),
        ("--name My_Model", "'My_Model' is not up to 32 lower-case letters, digits and inner hyphens"),
        ("--name 7b", "beginning with a letter"),
        (f"--name {'a' * 33}", "up to 32"),
        ("--namespace team-", "'team-' is not up to 63 lower-case"),
        ("--namespace=a\n", "'a\\n' is not"),
        ("--image=a;b", "'a;b' is not an image's name"),
        ("--image https://example.com/a", "is not an image's name"),
        ("--image example.com/Engine", "lower-case-path"),
        ("--model=", "'' is not a model's name"),
        ("--model=--help", "'--help' is not a model's name"),
        ("--model=a\nb", "'a\\nb' is not a model's name"),
        ("Qwen/Qwen3-8B", "'Qwen/Qwen3-8B' is not a flag for vLLM"),
        ("-- --tensor_parallel_size=2", "use --gpus-per-worker"),
        ("-- --tensor-parallel 2", "use --gpus-per-worker"),
        ("--gpus-per-worker 4 -- --data-parallel-size 8", "--data-parallel-size multiplies the GPUs"),
        ("-- -dp 1 -pp=2", "-pp multiplies the GPUs"),
        ("-- --pipeline_parallel 10", "--pipeline-parallel-size multiplies the GPUs"),
        ("-- --prefill-context-parallel-size=2", "and --replicas for more"),
        ("--engine sglang --form dynamo", "--engine sglang has only --form deployments"),
        ("--engine sglang --placement colocated", "with --placement separate or spread"),
        ("--engine sglang --provider gb200", "other than nvlink and gb200"),
        ("--engine sglang -- --tp 2", "the recipe sets SGLang's --tp-size itself: use --gpus-per-worker"),
        ("--engine sglang -- --disaggregation-transfer-backend=mooncake", "only nixl runs on TensorFerry"),
        ("--engine sglang -- --pp-size 1 --dp 2", "SGLang's --dp-size multiplies the GPUs"),
        ("-- --enforce-eager --port 1", "the recipe sets vLLM's --port itself"),
    ],
)
def test_bad_input_is_refused_with_the_reason_and_the_choices(arguments, reason):
    assert reason in refusal(A4, *arguments.split(" "))


@pytest.mark.parametrize(
    "options",
    [
        "--gpus-per-node 16 --gpus-per-worker 16",
        "-- --data-parallel-size 1 -pp=1 --decode-context-parallel-size 2",
        "--engine sglang -- --dp-size=1 --attn-dp-size 4 --model-impl sglang",
        "--model a/b --prefill-gpus 3 --decode-gpus 6",
        f"--name {'a' * 32} --namespace {'1' * 63}",
        f"--image localhost:5000/team/a_b--c:V1.2@sha256:{'0' * 64}",
    ],
)
def test_input_at_the_limits_is_accepted(options):
    assert len(workers(recipe(f"--provider tcp {options}"))) == 2
