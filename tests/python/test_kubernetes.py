"""The recipes on a real API server, scheduler and controller manager."""

import json
import os
import socket
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

import gb200
import leader_worker_sets
from control_plane import Cluster, ControlPlane
from ports import free_port
from recipes import (
    A4,
    AKS_TAINT,
    OVERLAYS,
    after_the_shell,
    engine_python,
    is_router,
    overlay_text,
    pod_templates,
    recipe,
    recipe_text,
    role_of,
    workers,
)

A4_LABELS = {"cloud.google.com/gke-accelerator": "nvidia-b200"}
ROOTS = [f"pci{index // 2}" for index in range(8)]  # Two GPUs and two NICs on each.
NICS = {
    "gke-roce": {f"networking.gke.io.networks/rdma-{index}{part}": "1" for index in range(8) for part in ("", ".IP")},
    "aws-efa": {"vpc.amazonaws.com/efa": "32"},
    "aks-ib": {"rdma/shared_ib": "63"},
    "nebius-ib": {"rdma/ib": "63"},
    "nscale-ib": {"rdma/ib": "63"},
    "generic-rdma": {"rdma/ib": "8"},
}


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as started:
        started.define(gb200.compute_domain_definition())
        started.define(leader_worker_sets.definition())
        yield started


@pytest.fixture
def cluster(plane, cleanup):
    made = Cluster(plane)
    cleanup.callback(made.close)
    made.add_node(gpu_taint=False)  # For the router.
    return made


def add_a4(cluster, claimed_gpus=False, nics=ROOTS[::-1]):
    """A node's GPUs come from the device plugin or from the DRA driver, never from both."""
    node = cluster.add_node({} if claimed_gpus else {"nvidia.com/gpu": "8"}, A4_LABELS)
    cluster.add_devices(node, "mrdma.google.com", nics)
    if claimed_gpus:
        cluster.add_devices(node, "gpu.nvidia.com", ROOTS)


def claims_gpus(options):
    return any(word in options for word in ("pair", "colocated", "nvlink"))


def worker_pods(cluster):
    return [pod for pod in cluster.rolled_out() if role_of(pod) != "router"]


def nodes_of(pods):
    return {pod["spec"]["nodeName"] for pod in pods}


def names_of(pods):
    return {pod["metadata"]["name"] for pod in pods}


def dynamo_pods(options):
    """After the objects that they need, since no operator makes them from the graph."""
    *needed, graph = recipe(options, "--form", "dynamo")
    return needed + [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {**each.get("metadata", {}), "name": role},
            "spec": each["spec"],
        }
        for role, each in pod_templates([graph]).items()
    ]


@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if "dynamo" not in name and "wide" not in name])
def test_each_overlay_is_accepted_and_its_pods_find_nodes(cluster, overlay):
    for _ in range(2):
        if overlay.startswith("gke-a4"):
            add_a4(cluster, claims_gpus(overlay))
        elif overlay == "gb200":
            gb200.add_node(cluster, "rack-1")
        elif overlay == "nvlink":
            cluster.add_devices(cluster.add_node(other_taints=[AKS_TAINT]), "gpu.nvidia.com", ROOTS)
        else:
            labels = {"node.kubernetes.io/instance-type": "p5.48xlarge"} if overlay == "aws-efa" else {}
            cluster.add_node({"nvidia.com/gpu": "8", **NICS.get(overlay, {})}, labels, other_taints=[AKS_TAINT])
    cluster.apply(overlay_text(overlay))
    gb200.act_as_driver(cluster)
    pods = cluster.rolled_out()
    together = "colocated" in overlay or overlay == "nvlink"
    assert sorted(map(role_of, pods)) == (["colocated"] if together else ["decode", "prefill", "router"])
    selector = json.loads(cluster.kubectl("get", "service/llm-router", "-o", "jsonpath={.spec.selector}"))
    (served,) = (pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items())
    assert is_router(served["spec"]["containers"][-1])
    assert {pod["spec"]["serviceAccountName"] for pod in pods if role_of(pod) != "router"} == {"llm-worker"}


@pytest.mark.parametrize("pairing", ["", "--pair-nics"])
@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (2, 2), (4, 4), (8, 8), (2, 8)])
def test_a4_workers_get_a_nic_of_their_own_for_each_gpu(cluster, pairing, prefill, decode):
    for _ in range(1 if prefill + decode <= 8 else 2):
        add_a4(cluster, claimed_gpus=bool(pairing))
    cluster.apply(recipe_text(f"{A4} {pairing} --prefill-gpus {prefill} --decode-gpus {decode}"))
    all_nics = set()
    for pod in worker_pods(cluster):
        gpus, devices = {"prefill": prefill, "decode": decode}[role_of(pod)], cluster.devices_of(pod)
        nics = {device for request, device in devices if request.startswith("rdma")}
        assert [node for node, _ in nics] == [pod["spec"]["nodeName"]] * gpus
        all_nics |= nics
        limits = pod["spec"]["containers"][0]["resources"].get("limits")
        assert limits == (None if pairing else {"nvidia.com/gpu": str(gpus)})
        if pairing:
            roots = {request: name.rpartition("-")[2] for request, (_, name) in devices}
            assert len(roots) == 2 * gpus
            assert all(roots[f"gpu-{index}"] == roots[f"rdma-{index}"] for index in range(gpus))
    assert len(all_nics) == prefill + decode


@pytest.mark.parametrize("options", ["", "--pair-nics", "--placement colocated"])
def test_a_full_node_takes_a_replacement_and_then_a_rollout(cluster, options):
    add_a4(cluster, claims_gpus(options))
    cluster.apply(recipe_text(f"{A4} {options}"))
    first = worker_pods(cluster)
    cluster.delete_pod(first[0])
    second = worker_pods(cluster)
    assert names_of(first) - names_of(second) == names_of(first[:1])
    cluster.apply(recipe_text(f"{A4} {options} --image example.com/engine:2"))
    third = worker_pods(cluster)
    assert [pod["spec"]["containers"][0]["image"] for pod in third] == ["example.com/engine:2"] * len(first)
    assert nodes_of(third) == nodes_of(first)


def test_workers_are_resized_on_a_full_node_by_applying_again(cluster):
    add_a4(cluster)
    for gpus, replicas in ((4, 1), (2, 1), (2, 2)):
        cluster.apply(recipe_text(f"{A4} --gpus-per-worker {gpus} --replicas {replicas}"))
        assert [len(cluster.devices_of(pod)) for pod in worker_pods(cluster)] == [gpus] * (2 * replicas)


def test_a_worker_without_its_nics_stays_pending_and_says_why(cluster):
    add_a4(cluster, nics=ROOTS[:3])
    cluster.apply(recipe_text(A4))
    cluster.plane.wait_for(
        lambda: sum("cannot allocate all claims" in why for why in cluster.reasons_for_pending()) == 2
    )
    add_a4(cluster)
    assert len(nodes_of(worker_pods(cluster))) == 1


def test_a_worker_waits_for_a_node_whose_disk_holds_the_model(cluster):
    cluster.add_node({"nvidia.com/gpu": "8", "ephemeral-storage": "60Gi"})
    cluster.apply(recipe_text("--provider tcp"))
    cluster.plane.wait_for(
        lambda: sum("Insufficient ephemeral-storage" in why for why in cluster.reasons_for_pending()) == 2
    )
    large = cluster.add_node({"nvidia.com/gpu": "8", "ephemeral-storage": "170Gi"})
    assert nodes_of(worker_pods(cluster)) == {large}


def test_spread_workers_wait_for_a_second_node_and_still_roll_out(cluster):
    add_a4(cluster)
    cluster.apply(recipe_text(f"{A4} --placement spread"))
    cluster.plane.wait_for(lambda: any("anti-affinity" in why for why in cluster.reasons_for_pending()))
    add_a4(cluster)
    assert len(nodes_of(worker_pods(cluster))) == 2
    cluster.apply(recipe_text(f"{A4} --placement spread --replicas 2 --image example.com/engine:2"))
    places = [(role_of(pod), pod["spec"]["nodeName"]) for pod in worker_pods(cluster)]
    assert (len(places), len(set(places))) == (4, 2)


def test_colocated_workers_share_one_claim_without_any_privilege(cluster):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=baseline")
    add_a4(cluster, claimed_gpus=True)
    cluster.apply(
        recipe_text(
            f"{A4} --placement colocated --prefill-gpus 1 --decode-gpus 2 --prefill-replicas 4 --decode-replicas 2"
        )
    )
    claims = [cluster.devices_of(pod) for pod in worker_pods(cluster)]
    assert [len(claim) for claim in claims] == [4, 4]
    assert len({*claims[0], *claims[1]}) == 8


@pytest.mark.parametrize("options", ["", "--placement spread", "--gpus-per-worker 1"])
def test_gb200_workers_get_a_node_each_in_one_clique_and_roll_out(cluster, options):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=baseline")
    cliques = {gb200.add_node(cluster, clique): clique for clique in ("rack-1", "rack-2") * 4}
    for replicas, image in ((1, "engine:1"), (2, "engine:2")):  # The ComputeDomain's spec cannot change.
        cluster.apply(recipe_text(f"--provider gb200 {options} --replicas {replicas} --image {image}"))
        gb200.act_as_driver(cluster)
        pods = worker_pods(cluster)
        assert len(nodes_of(pods)) == 2 * replicas
        assert len({cliques[node] for node in nodes_of(pods)}) == 1
        assert [[node for _, (node, _) in cluster.devices_of(pod)] for pod in pods] == [
            [pod["spec"]["nodeName"]] for pod in pods
        ]
    assert nodes_of(cluster.pods()) <= set(cliques)  # The router's image is for Arm too.


def test_a_gb200_worker_waits_rather_than_leave_its_clique(cluster):
    cliques = {gb200.add_node(cluster, clique): clique for clique in ("rack-1", "rack-2", None)}
    cluster.apply(recipe_text("--provider gb200 --gpus-per-worker 2"))
    gb200.act_as_driver(cluster)
    cluster.plane.wait_for(lambda: any("pod affinity rules" in why for why in cluster.reasons_for_pending()))

    def placed():
        return [pod for pod in cluster.pods() if role_of(pod) != "router" and "nodeName" in pod["spec"]]

    (first,) = nodes_of(cluster.plane.wait_for(placed))
    second = gb200.add_node(cluster, cliques[first])
    assert nodes_of(worker_pods(cluster)) == {first, second}


def test_colocated_gb200_workers_need_no_compute_domain(cluster):
    node = gb200.add_node(cluster, None, claimed_gpus=True)
    assert "computedomain" not in cluster.apply(
        recipe_text("--provider gb200 --placement colocated --gpus-per-worker 2")
    )
    (pod,) = worker_pods(cluster)
    assert [pool for _, (pool, _) in cluster.devices_of(pod)] == [node] * 4


def test_the_pods_of_the_dynamo_form_find_gb200_nodes(cluster):
    nodes = {gb200.add_node(cluster, "rack-1") for _ in range(2)}
    cluster.apply(yaml.safe_dump_all(dynamo_pods("--provider gb200")))
    gb200.act_as_driver(cluster)
    assert nodes_of(cluster.scheduled()) == nodes


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("numNodes: 0", "numNodes: all", "must be of type integer"),
        ("numNodes", "nodes", "unknown field"),
        ("numNodes: 0", "numNodes: 2", "immutable"),
    ],
)
def test_the_server_checks_a_compute_domain(cluster, right, wrong, complaint):
    good = yaml.safe_dump(recipe("--provider gb200")[0])
    assert "computedomain.resource.nvidia.com/llm created" in cluster.apply(good)
    with pytest.raises(AssertionError, match=complaint):
        cluster.apply(good.replace(right, wrong))


def test_the_server_reads_odd_names_as_they_were_given(cluster):
    cluster.plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": "1e3"}})
    model = '/models/it\'s "new": #1, ü'
    text = recipe_text("--provider tcp --name y --namespace 1e3 --image 0x1f --model", model)
    result = cluster.plane.kubectl("create", "--dry-run=server", "-o", "yaml", "-f", "-", text=text)
    assert result.returncode == 0, result.stderr
    stored = list(yaml.safe_load_all(result.stdout))
    assert {
        (each["metadata"]["namespace"], each["metadata"]["labels"]["app.kubernetes.io/instance"]) for each in stored
    } == {("1e3", "y")}
    assert [(each["image"], each["args"][2]) for each in workers(stored)] == [("0x1f", model)] * 2


@pytest.mark.parametrize("options", [A4, f"{A4} --pair-nics"])
def test_the_pods_of_the_dynamo_form_are_accepted_and_get_their_nics(cluster, options):
    add_a4(cluster, claims_gpus(options))
    cluster.apply(yaml.safe_dump_all(dynamo_pods(options)))
    requests = [
        name
        for pod in cluster.scheduled()
        if pod["metadata"]["name"] != "frontend"
        for name, _ in cluster.devices_of(pod)
    ]
    assert sum(name.startswith("rdma") for name in requests) == 8


@pytest.mark.parametrize("options", [A4, f"{A4} --engine sglang", "--provider gb200"])
def test_the_pods_of_wide_workers_are_accepted_and_each_gets_a_whole_node(cluster, options):
    for _ in range(5):
        gb200.add_node(cluster, "rack-1") if "gb200" in options else add_a4(cluster)
    manifests = recipe(f"{options} {leader_worker_sets.DEEPSEEK} --prefill-nodes 2 --decode-nodes 3")
    created = cluster.apply(yaml.safe_dump_all([*manifests, *leader_worker_sets.pods_of_groups(manifests)]))
    assert created.count("leaderworkerset.leaderworkerset.x-k8s.io/llm-") == 2
    gb200.act_as_driver(cluster)
    assert len(nodes_of(pod for pod in cluster.scheduled() if role_of(pod) != "router")) == 5


@pytest.mark.skipif("TEST_DYNAMO_CRD" not in os.environ, reason="needs TEST_DYNAMO_CRD, the path of Dynamo's CRD")
def test_the_dynamo_form_suits_dynamos_schema(cluster):
    definition = yaml.safe_load(Path(os.environ["TEST_DYNAMO_CRD"]).read_text())
    # The webhook that converts between versions is part of the operator.
    (version,) = (each for each in definition["spec"]["versions"] if each["name"] == "v1beta1")
    definition["spec"] |= {"versions": [{**version, "storage": True}], "conversion": {"strategy": "None"}}
    cluster.plane.define(definition)
    good = overlay_text("gke-a4-dranet-dynamo")
    largest = f"{A4} --pair-nics --placement spread --gpus-per-worker 8 --replicas 1000"
    others = [largest, *(f"--provider {name}" for name in [*NICS, "gb200", "tcp"])]
    for text in [good, *(recipe_text(options, "--form", "dynamo") for options in others)]:
        assert "dynamographdeployment.nvidia.com/llm created" in cluster.apply(text, "--dry-run=server")
    for right, wrong, complaint in [
        ("sharedMemorySize", "sharedMemory", "unknown field"),
        ("resourceClaimTemplateName", "templateName", "unknown field"),
        ("type: prefill", "type: prefiller", "Unsupported value"),
        ("runtimeVersionOverride: ", "runtimeVersionOverride: v", "should match"),
        ("name: prefill", "name: Decode", "unique case-insensitively"),
    ]:
        with pytest.raises(AssertionError, match=complaint):
            cluster.apply(good.replace(right, wrong), "--dry-run=server")


def may(cluster, account, verb, resource, namespace=None):
    question = {
        "user": f"system:serviceaccount:{cluster.namespace}:{account}",
        "resourceAttributes": {"namespace": namespace or cluster.namespace, "verb": verb, "resource": resource},
    }
    review = cluster.plane.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": question})
    return review["status"]["allowed"]


def test_the_router_may_watch_pods_and_no_more_and_the_workers_not_even_that(cluster):
    cluster.apply(recipe_text("--provider tcp"))
    cluster.plane.wait_for(lambda: may(cluster, "llm-router", "watch", "pods"))
    assert not may(cluster, "llm-router", "delete", "pods")
    assert not may(cluster, "llm-router", "get", "secrets")
    assert not may(cluster, "llm-router", "list", "pods", "default")
    assert not may(cluster, "llm-worker", "watch", "pods")


def test_dynamos_workers_get_the_role_that_the_operator_makes_later(cluster):
    cluster.apply(yaml.safe_dump_all(dynamo_pods("--provider tcp --name chat")))
    accounts = {pod["metadata"]["name"]: pod["spec"]["serviceAccountName"] for pod in cluster.pods()}
    assert accounts == {"frontend": "default", "prefill": "chat-worker", "decode": "chat-worker"}
    assert not may(cluster, "chat-worker", "watch", "endpoints")
    cluster.kubectl("create", "role", "chat-k8s-service-discovery-role", "--verb=watch", "--resource=endpoints")
    cluster.plane.wait_for(lambda: may(cluster, "chat-worker", "watch", "endpoints"))


def test_a_cloud_role_on_the_workers_account_outlasts_another_apply(cluster):
    cluster.apply(recipe_text("--provider tcp"))
    cluster.kubectl("annotate", "serviceaccount/llm-worker", "eks.amazonaws.com/role-arn=storage")
    cluster.apply(recipe_text("--provider tcp --image engine:2"))
    account = json.loads(cluster.kubectl("get", "serviceaccount/llm-worker", "-o", "json"))
    assert account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"] == "storage"


@pytest.mark.parametrize("overlay", ["tcp", "nvlink"])
def test_the_service_has_an_address_in_each_family_of_the_cluster(cluster, overlay):
    cluster.apply(overlay_text(overlay))
    assert cluster.kubectl("get", "service/llm-router", "-o", "jsonpath={.spec.ipFamilies[*]}") == "IPv4 IPv6"


class Ipv6Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6


class Engine(BaseHTTPRequestHandler):
    """Answers every request with its server's role, and with what the worker before it said."""

    def do_GET(self):
        self.reply({})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        source = request.get("kv_transfer_params", {}).get("remote_engine_id")
        if "bootstrap_host" in request:  # SGLang's router says so itself.
            source = f"{request['bootstrap_host']}:{request['bootstrap_port']}"
        self.reply({"route": [source, self.server.role], "kv_transfer_params": {"remote_engine_id": self.server.role}})

    def reply(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(("engine", "source"), [("vllm", "prefill"), ("sglang", "127.0.0.2:8998")])
def test_the_real_router_finds_the_workers_with_its_own_account(request, cleanup, tmp_path, engine, source):
    python, cluster = engine_python(engine), request.getfixturevalue("cluster")
    add_a4(cluster)
    cluster.apply(recipe_text(A4, "--engine", engine))
    pods = {role_of(pod): pod for pod in cluster.rolled_out()}
    worker_port, port = free_port(), free_port()
    decode = ("::1", Ipv6Server) if engine == "vllm" else ("127.0.0.3", ThreadingHTTPServer)
    for role, address, kind in (("prefill", "127.0.0.2", ThreadingHTTPServer), ("decode", *decode)):
        server = cleanup.enter_context(kind((address, worker_port), Engine))
        server.role = role
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cleanup.callback(server.shutdown)
        cluster.set_status(pods[role], {"podIP": address, "podIPs": [{"ip": address}]})
    (container,) = pods["router"]["spec"]["containers"]
    token = cluster.kubectl("create", "token", pods["router"]["spec"]["serviceAccountName"])
    on_loopback = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    words, _ = after_the_shell(container, tmp_path, namespace=cluster.namespace)
    command = [python, "-m", f"{engine}_router.launch_router", *words[words.index("--port") :], *on_loopback.split()]
    command += ["--service-discovery-port", str(worker_port)]
    router = cleanup.enter_context(
        subprocess.Popen(command, env={"KUBECONFIG": cluster.plane.write_kubeconfig("router", token)})
    )
    cleanup.callback(router.kill)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready():
        assert router.poll() is None
        try:
            return (
                direct.open(f"http://127.0.0.1:{port}{container['readinessProbe']['httpGet']['path']}").read() or True
            )
        except OSError:
            return False

    cluster.plane.wait_for(is_ready)
    body = json.dumps({"model": "Qwen/Qwen3-32B", "prompt": "Hello"}).encode()
    completion = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
    )
    assert json.load(direct.open(completion))["route"] == [source, "decode"]
