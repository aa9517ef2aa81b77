import importlib.metadata
import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from buffers import require_real_gpu
from ports import free_port
from tensorferry.cli import bench_moe
from tensorferry.cli.main import main
from tensorferry.testing.failure import RunFailed
from tensorferry.testing.moe import flashinfer_timing
from tensorferry.testing.moe.scenario import Model, RivalTiming, Scenario, Timing
from test_cli import tensorferry

SMALL_MODEL = Model(hidden=256, top_k=2, experts=8, sm_budget=0)


def test_the_demo_loses_a_rank_and_replaces_it():
    result = tensorferry("demo", "moe")
    assert result.returncode == 0, result.stderr
    for text in ("2, 3 joined", "2 killed in a dispatch", "Phase 3   2 joined", "every sum was right"):
        assert text in result.stdout
    assert "a new rank 2 pulled its 8 experts (32 KiB over shm)" in result.stdout
    assert result.stdout.count("check() reported that step; its repeat and the next 3 were exact") == 2


def test_a_plan_in_nixl_eps_format(tmp_path):
    (plan := tmp_path / "plan.json").write_text("[[0], [0, 1, 3], [0, -1, 3], [0, 1]]")
    sizes = "--hidden", 256, "--tokens", 8, "--timeout", 2, "--link", "proxy", "--device", "cpu"
    result = tensorferry("bench", "moe", "--plan", plan, *sizes, "--json", tmp_path / "out.json")
    assert result.returncode == 0, result.stderr
    phases = json.loads((tmp_path / "out.json").read_text())["phases"]
    events = [(phase["ranks"], phase["joined"], phase["left"], phase["killed"]) for phase in phases]
    assert events == [([0], [0], [], []), ([0, 1, 3], [1, 3], [], []), ([0, 3], [], [], [1]), ([0, 1], [1], [3], [])]
    assert all(phase["step_seconds"] > 0 for phase in phases)


def test_ranks_that_a_launcher_has_started_time_their_group(tmp_path):
    sizes = "--hidden", "128", "--experts", "8", "--top-k", "2", "--tokens", "1", "--link", "proxy", "--device", "cpu"
    command = sys.executable, "-m", "tensorferry", "bench", "moe", "--torchrun", *sizes, "--json", tmp_path / "out.json"
    launch = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    ranks = [subprocess.Popen(command, env=launch | {"RANK": rank}) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    (timing,) = json.loads((tmp_path / "out.json").read_text())["timings"]
    assert (timing["name"], timing["links"]) == ("2 ranks, 1 token", {"proxy": 1})
    assert "RANK is missing" in tensorferry("bench", "moe", "--torchrun").stderr


def test_the_benchmark_on_the_cpu_runs_beside_gloo(tmp_path):
    sizes = "--hidden", 128, "--experts", 8, "--top-k", 2
    result = tensorferry("bench", "moe", "--device", "cpu", *sizes, "--json", tmp_path / "out.json")
    assert result.returncode == 0, result.stderr
    timings = {timing["name"]: timing for timing in json.loads((tmp_path / "out.json").read_text())["timings"]}
    assert timings["2 ranks, 128 tokens, packed, BF16, by gloo"]["pair"] > 0
    assert timings["2 ranks, 1 token, expert-major, FP8, with a table"]["pair"] > 0
    assert 0 < timings["2 ranks, 128 tokens, packed, BF16"]["combine_link_bytes"] <= 128 * 256


@pytest.fixture
def bench(capsys):
    """Runs the command in this process, which is quicker. Gives its status and what it printed."""

    def run(*arguments):
        try:
            main(["bench", "moe", *map(str, arguments)])
        except SystemExit as end:
            return end.code, capsys.readouterr().err
        return 0, capsys.readouterr().out

    with mock.patch.dict(os.environ):
        yield run


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--device cpu --only gloo --only nothing", "'nothing' matches none of: 2 ranks, 1 token"),
        ("--only gloo --plan plan.json", "do not go with --plan"),
        ("--against flashinfer --plan plan.json", "do not go with --plan"),
        ("--against flashinfer --device cpu", "needs a GPU"),
        ("--against flashinfer --top-k 4", "needs --hidden 7168 --top-k 8 --experts 256"),
        ("--against nixl", "invalid choice"),
    ],
)
def test_bad_arguments(bench, arguments, cause):
    status, text = bench(*arguments.split())
    assert (status, cause in text) == (2, True), text


@pytest.fixture
def flashinfer_folder(tmp_path, monkeypatch):
    """The only place where packages are found. It has an empty FlashInfer, and there is no nvcc."""
    (metadata := tmp_path / "flashinfer_python-0.dist-info" / "METADATA").parent.mkdir()
    metadata.write_text(f"Name: flashinfer-python\nVersion: {flashinfer_timing.VERSION}\n")
    (kernels := tmp_path / "flashinfer" / "data" / flashinfer_timing._KERNELS).parent.mkdir(parents=True)
    kernels.touch()
    discover = importlib.metadata.Distribution.discover
    monkeypatch.setattr(importlib.metadata.Distribution, "discover", lambda name: discover(name=name, path=[tmp_path]))
    for name in ("PATH", "CUDA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    return SimpleNamespace(root=tmp_path, metadata=metadata, kernels=kernels)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: folder.metadata.parent.rename(folder.root / "gone"), "needs the package flashinfer-python"),
        (lambda folder: folder.metadata.write_text("Name: flashinfer-python\nVersion: 0.7.9\n"), "not of 0.7.9"),
        (lambda folder: folder.kernels.unlink(), "moeAlltoAllKernels.cu"),
        (lambda folder: None, "needs nvcc"),
    ],
)
def test_what_flashinfer_lacks_is_named(flashinfer_folder, bench, spoil, cause):
    spoil(flashinfer_folder)
    status, text = bench("--against", "flashinfer")
    assert (status, cause in text) == (1, True), text


def test_flashinfer_is_compiled_once_for_a_source_and_a_gpu(flashinfer_folder, monkeypatch):
    (nvcc := flashinfer_folder.root / "nvcc").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exit\nfor last; do :; done\n: >"$last"\necho >>"$0.runs"\n'
    )
    nvcc.chmod(0o755)
    installation = flashinfer_timing.find_installation(Model(7168, 8, 256, 0))
    with pytest.raises(RunFailed, match="is not the file that"):
        flashinfer_timing.build(installation, (9, 0))
    monkeypatch.setattr(flashinfer_timing, "_EDITS", ())
    libraries = {flashinfer_timing.build(installation, capability) for capability in [(9, 0), (9, 0), (10, 0)]}
    flashinfer_folder.kernels.write_text("// Changed.")
    libraries.add(flashinfer_timing.build(installation, (9, 0)))
    assert set((flashinfer_folder.root / "tensorferry").iterdir()) == libraries
    assert len(libraries) == nvcc.with_suffix(".runs").read_text().count("\n") == 3


def test_flashinfer_gets_a_column_in_the_chosen_rows_that_it_can_run(bench, monkeypatch, tmp_path):
    def choose_device(wanted):
        assert (os.environ["CUDA_DEVICE_MAX_CONNECTIONS"], os.environ["CUDA_MODULE_LOADING"]) == ("32", "EAGER")
        return object, "no GPU"

    scenarios = Scenario("First"), Scenario("Second", layout="rank_major", calls="streams"), Scenario("Third")
    ours = SimpleNamespace(SCENARIOS=scenarios, measure=lambda model, scenario: Timing(scenario.name, 5e-6))
    rival = SimpleNamespace(measure=lambda model, scenario: RivalTiming(7e-6, 4e-6, 3e-6))
    monkeypatch.setitem(sys.modules, "tensorferry.testing.moe.gpu_timing", ours)
    monkeypatch.setattr(bench_moe, "choose_device", choose_device)
    monkeypatch.setattr(flashinfer_timing, "find_installation", lambda model: "found")
    monkeypatch.setattr(flashinfer_timing, "FlashInfer", lambda installation: rival)
    os.environ["CUDA_MODULE_LOADING"] = "LAZY"

    _, text = bench("--against", "flashinfer", "--only", "FIRST", "--only", "sec", "--json", tmp_path / "out.json")
    assert [line.split() for line in text.splitlines()[-2:]] == [["First", "5.0"], ["Second", "5.0", "7.0"]]
    timings = json.loads((tmp_path / "out.json").read_text())["timings"]
    assert [timing["flashinfer"] for timing in timings] == [None, {"pair": 7e-6, "dispatch": 4e-6, "combine": 3e-6}]
    status, text = bench("--against", "flashinfer", "--only", "first")
    assert (status, "no row that FlashInfer can run" in text) == (2, True), text


@pytest.fixture
def gpu_timing():
    require_real_gpu()
    import torch

    from tensorferry.testing.moe import gpu_timing

    with torch.cuda.stream(torch.cuda.current_stream()):  # Puts it back afterwards.
        yield gpu_timing


@pytest.mark.parametrize("layout", ["expert_major", "packed"])
def test_the_benchmark_on_a_gpu_finds_its_bf16_sums_right(gpu_timing, layout):
    scenario = Scenario("test", format="bf16", layout=layout)
    assert gpu_timing.measure(SMALL_MODEL, scenario).pair > 0
    assert gpu_timing.measure(SMALL_MODEL, scenario.with_table()).pair > 0


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_the_benchmark_on_a_gpu_finds_its_zero_copy_sums_right(gpu_timing, format):
    scenario = Scenario("test", ranks=2, layout="rank_major", format=format, calls="streams", zero_copy=True)
    assert gpu_timing.measure(SMALL_MODEL, scenario).pair > 0


def test_the_benchmark_on_a_gpu_does_not_time_a_slow_host(gpu_timing, monkeypatch):
    launch, delay = gpu_timing.Replay.launch, 1e-3
    monkeypatch.setattr(gpu_timing.Replay, "launch", lambda replay: (time.sleep(delay), launch(replay)))
    timing = gpu_timing.measure(SMALL_MODEL, Scenario("test", ranks=2, tokens=1, calls="streams"))
    assert 0 < timing.dispatch < delay / 20  # A graph has ten steps, so the host's pace is a tenth of the delay.


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("[[0, 1]", "not JSON"),
        ("[]", "list of phases"),
        ("[[0], [0, true]]", "phase 1 is not a list of integers"),
        ("[[0, 256]]", "above 255"),
        ("[[0, 1, -1]]", "names a rank twice"),
        ("[[0], [-1]]", "no rank that lives"),
    ],
)
def test_a_bad_plan(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "plan.json").write_text(text)
    result = tensorferry("bench", "moe", "--plan", tmp_path / "plan.json")
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
