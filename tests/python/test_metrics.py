"""The Prometheus endpoint and the NVTX ranges."""

import contextlib
import functools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

import tensorferry
from buffers import KIB, require_gpu
from harness import PATIENCE, Node, ending, eventually, frozen, raises
from moe_harness import Lockstep, new_group, small_shape
from ports import free_port
from storing import whole
from tensorferry.testing.moe.devices import Cpu
from tensorferry.testing.moe.reference import Delivery
from tensorferry.testing.moe.workload import Workload
from tensorferry.testing.worker import Worker

ALERTS = Path(__file__).parents[2] / "examples/alerts.yaml"
DASHBOARD = Path(__file__).parents[2] / "deploy/grafana/tensorferry.json"


def get(port, path="/metrics"):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE) as reply:
        return reply.read().decode()


def figure(text, name, **labels):
    """The sum of the series that have these labels; None if there is none."""
    values = [
        float(value)
        for spelt, value in re.findall(rf"^{name}{{(.*)}} (\S+)$", text, re.MULTILINE)
        if all(f'{label}="{each}"' in spelt for label, each in labels.items())
    ]
    return sum(values) if values else None


def read_from(node, metadata):
    peer = node.agent.add_peer(metadata)
    return ending(node.agent.read(node.agent.prepare(node.regions[0]), peer.prepare(peer.regions[0])))


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def owner(new_node):
    node = new_node("owner", paths="tcp")
    node.add("dram", KIB, seed=1)
    return node


def test_bytes_errors_and_fallbacks_are_counted_by_path(new_node, owner, port, tmp_path):
    node = new_node("reader", metrics_port=port, paths="tcp,file", log="error")
    region, metadata = node.add("dram", KIB), owner.metadata()
    assert figure(get(port), "tensorferry_transfer_bytes_total", path="tcp") == 0
    assert [read_from(node, metadata) for _ in range(3)] == ["done"] * 3
    file = node.agent.register_file(tmp_path / "kv", create=True)
    assert [ending(whole(node.agent, each, region, file)) for each in ("read", "write")] == ["NOT_FOUND", "done"]
    owner.deregister()
    assert read_from(node, metadata) == "STALE"
    node.deregister()

    text = get(port)
    for name, labels, expected in [
        ("tensorferry_transfer_bytes_total", {"agent": "reader", "path": "tcp", "direction": "read"}, 3 * KIB),
        ("tensorferry_transfer_bytes_total", {"path": "file"}, KIB),
        ("tensorferry_transfers_total", {}, 4),
        ("tensorferry_transfer_seconds_bucket", {"path": "tcp", "le": "+Inf"}, 3),
        ("tensorferry_errors_total", {"path": "tcp", "code": "stale"}, 1),
        ("tensorferry_errors_total", {"path": "file", "code": "not_found"}, 1),
        ("tensorferry_transfer_failures_total", {}, 2),
        ("tensorferry_slow_path_falls_total", {}, 0),
        ("agent_rx_bytes_total", {"agent_name": "reader", "hostname": socket.gethostname()}, 3 * KIB),
        ("agent_tx_requests_num_total", {}, 1),
        ("agent_memory_registered_total", {}, KIB),
        ("agent_memory_deregistered_last_bytes", {}, KIB),
        ("agent_xfer_post_time_us_count", {}, 6),
        ("agent_errors_total", {"status": "backend"}, 1),
    ]:
        assert figure(text, name, **labels) == expected, (name, labels)


def test_each_fallback_counts_though_one_warns(new_node, cleanup, port):
    require_gpu()
    far = cleanup.enter_context(Worker(Node, "far", {}))
    far.call("add", "private", KIB)
    node = new_node("near", metrics_port=port, log="error", staging_vram_mib=0)
    node.add("vram", KIB)
    assert [read_from(node, far.call("metadata")) for _ in range(2)] == ["done"] * 2
    assert figure(get(port), "tensorferry_slow_path_falls_total", path="shm") == 2


def test_staged_bytes_are_counted_by_where_their_buffer_is(new_node, cleanup, port):
    require_gpu()
    node = new_node("near", metrics_port=port)
    node.add("vram", KIB)
    for kind, paths in [("private", "cuda_ipc"), ("vram", "cuda_ipc"), ("vram", "tcp")]:
        far = cleanup.enter_context(Worker(Node, f"{kind} {paths}", {"paths": paths}))
        far.call("add", kind, KIB)
        assert read_from(node, far.call("metadata")) == "done"
    text = get(port)
    staged = {
        (path, memory): figure(text, "tensorferry_staged_bytes_total", path=path, memory=memory)
        for path in ("cuda_ipc", "tcp")
        for memory in ("vram", "host")
    }
    assert staged == {("cuda_ipc", "vram"): KIB, ("cuda_ipc", "host"): 0, ("tcp", "vram"): 0, ("tcp", "host"): KIB}


def test_moe_timeouts_and_masks_are_counted(cleanup, port, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_METRICS_PORT", str(port))
    group = new_group(cleanup, Cpu, Workload(small_shape()))
    names = [f"tensorferry_moe_{name}" for name in ("timeouts_total", "masks_total", "masked_ranks")]
    assert [figure(get(port), name) for name in names] == [0, 0, 0]
    group.ask_all("set_timeout", 0.05)
    group.call_each("run_rounds", {0: [group.new_rounds(1)]})
    assert [figure(get(port), name, rank=0) for name in names] == [1, 1, 1]


@pytest.mark.parametrize(("layout", "style"), [("expert_major", "graph"), ("rank_major", "whole"), ("flat", "split")])
def test_moe_tokens_bytes_durations_and_load_are_counted(cleanup, device, port, layout, style):
    workload = Workload(small_shape(layout, ranks=3), ragged=True)
    group = new_group(cleanup, device, workload, [0, 1], metrics_port=port)
    group.admit([2], link="proxy")
    before, rounds = get(port), group.new_rounds(2, style=style)
    began = time.monotonic()
    group.run_together(rounds)
    elapsed, after = time.monotonic() - began, get(port)

    def gained(name, **labels):
        first, last = (figure(text, f"tensorferry_moe_{name}", rank=0, **labels) or 0 for text in (before, after))
        return last - first

    batches = [{rank: workload.batch(round_, rank) for rank in range(3)} for round_ in rounds]
    deliveries = [Delivery(workload.shape, 0, each) for each in batches]
    came = sum(delivery.rank_counts for delivery in deliveries)
    assert [gained("tokens_total", direction=each) for each in ("sent", "received")] == [18, came.sum()]
    load = sum(delivery.expert_counts for delivery in deliveries)
    assert [gained("expert_tokens_total", expert=expert) for expert in range(3)] == load.tolist()
    for peer, link in enumerate(("local", "mapped", "proxy")):
        results = [Delivery(workload.shape, peer, each).sources for each in batches]
        rows = {"dispatch": came[peer], "combine": sum((sources == 0).sum() for sources in results)}
        assert {each: gained("received_bytes_total", operation=each, link=link) / 256 for each in rows} == rows
    for operation in ("dispatch", "combine"):
        assert gained("operation_seconds_count", operation=operation) == 2
        assert 0 < gained("operation_seconds_sum", operation=operation) < elapsed


def by_label(port, name, label):
    """The series that are not 0."""
    found = re.findall(rf'^tensorferry_{name}{{.*{label}="(\w+)"}} (\S+)$', get(port), re.MULTILINE)
    return {value: float(number) for value, number in found if float(number)}


def test_peers_are_counted_as_they_come_die_restart_and_go(new_node, cleanup, port):
    def start_far():
        far = cleanup.enter_context(Worker(Node, "far", {"paths": "tcp"}))
        return far, far.call("metadata")

    def events():
        names = "connections_lost", "connect_failures", "restarts"
        return [figure(get(port), f"tensorferry_peer_{name}_total") for name in names]

    peers = functools.partial(by_label, port, "peers", "state")
    node = new_node("near", metrics_port=port, paths="local,tcp", log="error")
    lists = [node.agent.prepare(node.add("dram", KIB)) for _ in range(2)]
    node.agent.read(*lists).wait(PATIENCE)
    assert (peers(), events()) == ({}, [0, 0, 0])
    far, metadata = start_far()
    with frozen(far):
        node.agent.add_peer(metadata)
        eventually(lambda: peers() == {"connecting": 1})
    node.agent.add_peer(metadata).paths()
    assert (peers(), events()) == ({"connected": 1}, [0, 0, 0])
    far.kill()
    eventually(lambda: peers() == {"unreachable": 1})
    assert events() == [1, 1, 0]
    peer = node.agent.add_peer(start_far()[1])
    eventually(lambda: peers() == {"connected": 1})
    node.agent.remove_peer(peer)
    eventually(lambda: peers() == {})
    assert events() == [1, 1, 1]


def test_incoming_links_are_counted(new_node, owner, port):
    node = new_node("served", metrics_port=port, paths="tcp")
    peer = owner.agent.add_peer(node.metadata())
    eventually(lambda: figure(get(port), "tensorferry_incoming_links") == 1)
    owner.agent.remove_peer(peer)
    eventually(lambda: figure(get(port), "tensorferry_incoming_links") == 0)


def test_leases_are_counted_from_their_grant_until_they_are_collected(new_node, owner, port):
    agent = new_node("lender", metrics_port=port, paths="tcp").agent
    leases = functools.partial(by_label, port, "leases", "state")
    given_back, revoked, _ = (agent.lend(range(count), 10 * PATIENCE) for count in (1, 2, 4))
    assert (leases(), figure(get(port), "tensorferry_leased_blocks")) == ({"lent": 3}, 7)
    owner.agent.add_peer(agent.metadata()).borrow(given_back.token()).give_back()
    for _ in range(2):
        agent.lend(range(8), 0.02)
        revoked.revoke(PATIENCE)
    eventually(lambda: leases() == {"lent": 1, "returned": 3})
    assert len(agent.returned_leases()) == 3
    assert leases() == {"lent": 1}
    assert by_label(port, "leases_ended_total", "outcome") == {"given_back": 1, "revoked": 1, "expired": 2}
    text = get(port)
    names = "leases_granted_total", "leased_blocks", "lease_seconds_count"
    assert [figure(text, f"tensorferry_{name}") for name in names] == [5, 4, 4]
    assert figure(text, "tensorferry_lease_seconds_sum") >= 0.04


def test_processes_share_a_port_and_hand_it_on(cleanup, owner, port):
    workers = []
    for name in ("first", "twin", "twin"):
        workers.append(cleanup.enter_context(Worker(Node, name, {"metrics_port": port, "paths": "tcp"})))
        workers[-1].call("add", "dram", KIB)
        assert workers[-1].call("apply", read_from, owner.metadata()) == "done"
    read = lambda text: [figure(text, "agent_rx_bytes_total", agent_name=name) for name in ("first", "twin")]  # noqa: E731
    eventually(lambda: read(get(port)) == [KIB, 2 * KIB])
    assert get(port).count('agent_rx_bytes_total{agent_name="twin"') == 1
    with frozen(workers[2]):
        eventually(
            lambda: (read(text := get(port)), figure(text, "tensorferry_silent_processes")) == ([KIB, 2 * KIB], 1)
        )
    workers[0].kill()

    def is_taken_over():
        with contextlib.suppress(OSError):
            return read(get(port)) == [None, 2 * KIB]

    eventually(is_taken_over)


def test_more_scrapes_than_fit_are_all_answered_while_a_process_is_frozen(cleanup, new_node, port):
    new_node("holder", metrics_port=port)
    member = cleanup.enter_context(Worker(Node, "member", {"metrics_port": port}))
    member.result()
    with frozen(member), contextlib.ExitStack() as stack:
        scrapers = []
        for _ in range(100):  # The server has room for 64.
            scrapers.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE)))
            scrapers[-1].sendall(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
        texts = [stack.enter_context(each.makefile()).read() for each in scrapers]
    assert [figure(text, "tensorferry_silent_processes") for text in texts] == [1] * 100
    eventually(lambda: 'agent="member"' in get(port))


def test_the_port_is_refused_when_taken_and_freed_at_the_close(port):
    with (
        socket.create_server(("127.0.0.1", port)),
        raises("SYSTEM", f"metrics_port: cannot listen on 127.0.0.1:{port}"),
    ):
        tensorferry.Agent(metrics_port=port)
    with tensorferry.Agent("a", metrics_port=port), contextlib.ExitStack() as stack:
        for request in (b"", b"\xff" * 100_000, b"GET /metrics HTTP/1.1\r\n") * 30:
            with contextlib.suppress(ConnectionError):
                stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(request)
        assert 'agent="a"' in get(port)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            get(port, "/other")
    socket.create_server(("127.0.0.1", port)).close()


def test_nixls_variables_are_honoured(monkeypatch, port):
    settings = {"ENABLE": "Y", "EXPORTER": "prometheus_mp", "PROMETHEUS_PORT": port, "PROMETHEUS_LOCAL": "y"}
    settings |= {"HISTOGRAM_BUCKETS_US": "7, 70", "ENABLED_METRICS": "agent_tx*, agent_xfer_time"}
    for name, value in settings.items():
        monkeypatch.setenv(f"NIXL_TELEMETRY_{name}", str(value))
    with tensorferry.Agent("a", bind="127.0.0.2"):
        text = get(port)
    assert re.findall(r'agent_xfer_time_us_bucket.*le="(.*)"', text) == ["7", "70", "+Inf"]
    assert [figure(text, f"agent_{side}_bytes_total") for side in ("tx", "rx")] == [0, None]
    for name, value in {"PROMETHEUS_PORT": "http", "HISTOGRAM_BUCKETS_US": "2,1", "ENABLE": "perhaps"}.items():
        with (
            monkeypatch.context() as patch,
            raises("INVALID_ARGUMENT", f'NIXL_TELEMETRY_{name} cannot be "{value}": it takes'),
        ):
            patch.setenv(f"NIXL_TELEMETRY_{name}", value)
            tensorferry.Agent()
    with tensorferry.Agent(metrics_port="off"), pytest.raises(urllib.error.URLError):
        get(port)


def start_prometheus(cleanup, folder, port):
    """Returns a function that calls its API, and gives None while it starts."""
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus")
    job = {"job_name": "workers", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    often = dict.fromkeys(("scrape_interval", "evaluation_interval"), "1s")
    (folder / "config.yaml").write_text(
        yaml.safe_dump({"global": often, "rule_files": [str(ALERTS)], "scrape_configs": [job]})
    )
    web = free_port()
    flags = f"--config.file={folder}/config.yaml --storage.tsdb.path={folder}/data --web.listen-address=127.0.0.1:{web}"
    server = subprocess.Popen(["prometheus", *flags.split()], stderr=subprocess.DEVNULL)
    cleanup.callback(lambda: (server.kill(), server.wait()))

    def call(path, parameters):
        assert server.poll() is None, "prometheus did not start"
        try:
            return json.loads(get(web, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]
        except urllib.error.HTTPError as error:
            if error.code != 503:
                pytest.fail(f"{parameters}: {error.read()}")
        except OSError:
            pass
        return None

    return call


def test_a_real_prometheus_scrapes_any_name_and_raises_an_alert(new_node, cleanup, port, tmp_path):
    name = 'a"} 1\nforged{b="\\ {{c}} 模型'
    node = new_node(name, metrics_port=port)
    file = node.agent.register_file(tmp_path / "kv", create=True)
    whole(node.agent, "write", node.add("dram", KIB), file).wait(PATIENCE)
    call = start_prometheus(cleanup, tmp_path, port)

    def query(expression):
        return (call("query", {"query": expression}) or {}).get("result")

    eventually(lambda: query("tensorferry_transfer_bytes_total > 0"))
    (series,) = query("tensorferry_transfer_bytes_total > 0")
    assert (series["metric"]["agent"], series["value"][1]) == (name.replace("\n", "\\x0a"), str(KIB))
    assert query("forged") == query("ALERTS") == []
    assert ending(whole(node.agent, "read", node.add("dram", 2 * KIB), file)) == "NOT_FOUND"
    eventually(lambda: query('ALERTS{alertname="TensorFerryTransfersFail", path="file"}'))


def test_each_query_of_the_dashboard_finds_series_in_a_real_prometheus(new_node, owner, cleanup, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_METRICS_PORT", str(port := free_port()))
    group = Lockstep(cleanup, Cpu(), small_shape())
    group.run_rounds(group.new_batches())
    node = new_node("reader", paths="tcp,file", log="error")
    region, empty = node.add("dram", KIB), node.agent.register_file(tmp_path / "kv", create=True)
    assert ending(whole(node.agent, "read", region, empty)) == "NOT_FOUND"
    call = start_prometheus(cleanup, tmp_path, port)

    def fill(text):
        for variable, value in {"$job": "workers", "$instance": ".*", "$__rate_interval": "1m"}.items():
            text = text.replace(variable, value)
        return text

    def has_series(expression):
        assert read_from(node, owner.metadata()) == "done"  # For the queries that leave out idle paths.
        return (call("query", {"query": fill(expression)}) or {}).get("result")

    dashboard = json.loads(DASHBOARD.read_text())
    source, *variables = dashboard["templating"]["list"]
    charts = [panel for panel in dashboard["panels"] if panel["type"] != "row"]
    assert (source["type"], source["query"]) == ("datasource", "prometheus")
    assert {each["datasource"]["uid"] for each in charts + variables} == {f"${{{source['name']}}}"}
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    for target in [target for chart in charts for target in chart["targets"]]:
        eventually(functools.partial(has_series, target["expr"]))
        labels = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert all(set(series["metric"]) == labels for series in has_series(target["expr"])), target
    for variable, expected in zip(variables, ("workers", f"127.0.0.1:{port}"), strict=True):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert call(f"label/{label}/values", {"match[]": fill(selector)}) == [expected]
    named = set(re.findall(r"tensorferry_\w+", DASHBOARD.read_text() + ALERTS.read_text()))
    assert named - set(call("label/__name__/values", {})) == set()

    ours = "".join(re.findall(r"^(?:# \w+ )?tensorferry_.*\n", get(port), re.MULTILINE))  # NIXL's names are NIXL's.
    lint = subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, capture_output=True, check=False)
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")


def test_the_alerts_use_only_metrics_that_exist():
    sources = "".join(path.read_text() for path in (ALERTS.parents[1] / "src").rglob("*.cpp"))
    used = {name.removesuffix("_bucket") for name in re.findall(r"tensorferry_\w+", ALERTS.read_text())}
    assert used
    assert [name for name in used if f'"{name}"' not in sources] == []


TRANSFER = """
import numpy as np, tensorferry
agent = tensorferry.Agent()
lists = [agent.prepare(agent.register(np.ones(1000, np.uint8))) for _ in range(2)]
agent.write(*lists).wait()
"""
EXCHANGE = """
import numpy as np
from tensorferry import moe
shape = moe.Shape(ranks=1, experts_per_rank=2, hidden=128, top_k=1, max_tokens=4)
with moe.StoreServer() as store, moe.Exchange(0, shape, store=store.address, device="cpu") as exchange:
    exchange.connect()
    arrivals = exchange.dispatch(np.ones((4, 128), np.uint16), np.zeros((4, 1), np.int64), np.ones((4, 1), np.float32))
    exchange.combine(arrivals.rows, arrivals.handle)
"""


def ranges_of(source):
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    profiler = next((each for folder in folders if (each := Path(folder, "libfake_profiler.so")).exists()), None)
    if not profiler:
        pytest.skip("needs the fake profiler, which is built with the fake driver")
    environment = os.environ | {"NVTX_INJECTION64_PATH": str(profiler)}
    return subprocess.check_output([sys.executable, "-c", source], env=environment, text=True).splitlines()


def test_a_profiler_sees_each_transfer_as_a_range():
    assert sorted(ranges_of(TRANSFER)) == ["end 1", "pop", "push post", "start 1 write 1000"]


def test_a_profiler_sees_each_call_of_an_exchange_as_a_range():
    assert ranges_of(EXCHANGE) == ["push dispatch", "pop", "push combine", "pop"]
