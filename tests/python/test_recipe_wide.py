"""Recipes for wide expert parallelism, whose workers are groups of pods."""

import itertools

import pytest

from leader_worker_sets import DEEPSEEK, pods_of_groups
from recipes import A4, after_the_shell, flag, is_router, pod_templates, recipe, refusal, role_of


def last_values(words):
    return dict(itertools.pairwise(words))


def commands_by_role(manifests, folder):
    commands = {"prefill": [], "decode": []}
    for pod in pods_of_groups(manifests):
        commands[role_of(pod)].append(last_values(after_the_shell(pod["spec"]["containers"][0], folder)[0]))
    return commands


def router_selects(manifests, role, pod):
    words = pod_templates(manifests)["router"]["spec"]["containers"][0]["args"]
    selector = itertools.takewhile(lambda word: word[0] != "-", words[words.index(f"--{role}-selector") + 1 :])
    return all(pod["metadata"]["labels"].get(key) == value for key, value in (each.split("=") for each in selector))


def test_the_pods_of_a_vllm_worker_hold_each_rank_once(tmp_path):
    commands = commands_by_role(recipe(f"{A4} {DEEPSEEK} --prefill-nodes 2 --decode-nodes 4"), tmp_path)
    for role, nodes, backend in (("prefill", 2, "deepep_high_throughput"), ("decode", 4, "deepep_low_latency")):
        assert [int(each["--data-parallel-start-rank"]) for each in commands[role]] == list(range(0, 8 * nodes, 8))
        names = "--data-parallel-size", "--data-parallel-size-local", "--tensor-parallel-size", "--all2all-backend"
        assert {tuple(each[name] for name in names) for each in commands[role]} == {(str(8 * nodes), "8", "1", backend)}
        assert {each["--data-parallel-address"] for each in commands[role]} == {f"llm-{role}-0.llm-{role}.default"}


def test_the_pods_of_an_sglang_worker_hold_each_rank_once(tmp_path):
    commands = commands_by_role(recipe(f"{A4} {DEEPSEEK} --engine sglang --decode-nodes 3"), tmp_path)
    for role, nodes, mode in (("prefill", 1, "normal"), ("decode", 3, "low_latency")):
        assert [int(each["--node-rank"]) for each in commands[role]] == list(range(nodes))
        names = "--nnodes", "--tensor-parallel-size", "--attn-dp-size", "--deepep-mode", "--dist-init-addr"
        wanted = str(nodes), str(8 * nodes), str(8 * nodes), mode, f"llm-{role}-0.llm-{role}.default:20000"
        assert {tuple(each[name] for name in names) for each in commands[role]} == {wanted}


@pytest.mark.parametrize(("engine", "serving"), [("vllm", [True] * 4), ("sglang", [True, False] * 2)])
def test_the_router_finds_the_pods_that_serve(engine, serving):
    manifests = recipe(f"{A4} {DEEPSEEK} --engine {engine} --nodes-per-worker 2 --replicas 2")
    assert is_router(pod_templates(manifests)["router"]["spec"]["containers"][0])
    for role in ("prefill", "decode"):
        found = {True: [], False: []}
        for pod in pods_of_groups(manifests):
            found[role_of(pod) == role].append(router_selects(manifests, role, pod))
        assert found == {True: serving, False: [False] * 4}


def test_a_users_back_end_wins(tmp_path):
    commands = commands_by_role(recipe(f"{A4} {DEEPSEEK} --nodes-per-worker 2 -- --all2all-backend nixl_ep"), tmp_path)
    assert {each["--all2all-backend"] for role in commands.values() for each in role} == {"nixl_ep"}


def test_on_gb200_both_roles_take_a_back_end_that_maps_other_nodes():
    templates = pod_templates(recipe(f"--provider gb200 {DEEPSEEK} --prefill-nodes 2 --decode-nodes 16"))
    for role, ranks in (("prefill", "8"), ("decode", "64")):
        (worker,) = templates[role]["spec"]["containers"]
        assert (flag(worker, "--all2all-backend"), flag(worker, "--data-parallel-size")) == ("deepep_v2", ranks)
        assert "--enable-cumem-allocator" in worker["args"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--model Qwen/Qwen3-32B", "has no experts; give --model"),
        ("--decode-nodes 100", "a decode worker of 100 nodes has 800 ranks"),
        ("--nodes-per-worker 0", "not a whole number from 1"),
        ("--gpus-per-worker 4", "takes whole nodes"),
        ("--provider tcp", "needs RDMA or NVLink between its nodes"),
        ("--provider nvlink", "needs RDMA or NVLink between its nodes"),
        ("--placement colocated", "--placement separate or spread"),
        ("--form dynamo", "--form deployments"),
        ("--provider gb200 --replicas 5", "20 nodes do not fit one NVLink domain"),
        ("-- -dp 1", "the recipe sets vLLM's -dp itself: use --nodes-per-worker"),
        ("-- --data-parallel-st 8", "the recipe sets vLLM's --data-parallel-start-rank itself"),
        ("-- --data_parallel_address=a", "the recipe sets vLLM's --data-parallel-address itself"),
        ("--engine sglang -- --nnodes 2", "the recipe sets SGLang's --nnodes itself"),
    ],
)
def test_bad_input_is_refused_with_the_reason(arguments, reason):
    assert reason in refusal(f"{A4} {DEEPSEEK} --nodes-per-worker 2 {arguments}")
