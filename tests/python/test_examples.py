import re
import subprocess
import sys
from pathlib import Path

from buffers import require_real_gpu

ROOT = Path(__file__).parents[2]


def example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def prefill_decode(*arguments):
    return example("prefill_decode.py", *arguments)


def check_that_the_tokens_depend_on_the_transfer(path, *arguments):
    whole = prefill_decode(*arguments)
    assert whole.returncode == 0, whole.stderr
    assert f"over {path}" in whole.stdout
    assert "the tokens are equal" in whole.stdout
    skipped = prefill_decode(*arguments, "--skip-transfer")
    assert skipped.returncode == 1
    assert "the tokens differ" in skipped.stderr


def test_a_pretrained_model_decodes_from_transferred_kv():
    check_that_the_tokens_depend_on_the_transfer("shm", "--model", "distilbert/distilgpt2", "--device", "cpu")


def test_a_model_on_the_gpu_decodes_from_transferred_kv():
    require_real_gpu()
    check_that_the_tokens_depend_on_the_transfer("cuda_ipc", "--random-weights", "--device", "cuda")


def test_fsdp2_weights_reach_tensor_parallel_servers_with_a_pretrained_tokenizer():
    result = example("sync_weights.py", "--random-weights")
    assert result.returncode == 0, result.stderr
    assert "over shm" in result.stdout
    assert "the tokens are equal" in result.stdout


def test_the_weight_sync_in_the_docs_runs():
    names = run_first_listing("docs/weights.md")
    assert (names["columns"] == names["weight"][:, 256:].astype("float16")).all()


def check_that_a_new_process_resumes_from_the_file(file, *arguments):
    saved = example("save_resume.py", "save", file, *arguments)
    assert f"saved {file.stat().st_size} bytes" in saved.stdout, saved.stderr
    resumed = example("save_resume.py", "resume", file, *arguments)
    assert (resumed.returncode, "the tokens are equal" in resumed.stdout) == (0, True), resumed.stderr
    file.write_bytes(bytes(file.stat().st_size))
    assert "the tokens differ" in example("save_resume.py", "resume", file, *arguments).stderr


def test_a_pretrained_model_resumes_from_saved_kv(tmp_path):
    check_that_a_new_process_resumes_from_the_file(
        tmp_path / "kv", "--model", "distilbert/distilgpt2", "--device", "cpu"
    )


def test_a_model_on_the_gpu_resumes_from_saved_kv(tmp_path):
    require_real_gpu()
    check_that_a_new_process_resumes_from_the_file(tmp_path / "kv", "--random-weights", "--device", "cuda")


def test_a_sharded_moe_block_matches_the_whole_block():
    command = [sys.executable, ROOT / "examples/sharded_moe.py", "--ranks", "2"]
    whole = subprocess.run(command, capture_output=True, text=True, check=False)
    assert whole.returncode == 0, whole.stderr
    assert "the outputs match" in whole.stdout
    alone = subprocess.run([*command, "--skip-connect"], capture_output=True, text=True, check=False)
    assert (alone.returncode, "the outputs differ" in alone.stderr) == (1, True)


def test_a_replicated_moe_model_keeps_its_tokens_through_two_kills():
    # Both runs share a process, because importing Transformers takes longer than they do.
    program = (
        "import runpy, sys; main = runpy.run_path(sys.argv.pop())['main']; main(); sys.argv += ['--skip-pull']; main()"
    )
    command = [sys.executable, "-c", program, ROOT / "examples/replicated_moe.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    whole, equal, _ = result.stdout.partition("the tokens are equal")
    assert equal, result.stderr
    assert (whole.count(" died"), whole.count("reported the step")) == (2, 4)
    assert (result.returncode, "the tokens differ" in result.stderr) == (1, True)


def run_first_listing(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    return names


def test_the_first_exchange_in_the_docs_runs():
    names = run_first_listing("docs/moe.md")
    assert names["sums"].float().allclose(2 * names["x"] * names["weights"].sum(1, True), rtol=0.01)


def test_the_placement_in_the_docs_runs():
    names = run_first_listing("docs/moe-placement.md")
    assert names["sums"].float().allclose(2 * names["x"] * names["weights"].sum(1, True), rtol=0.01)
    assert names["load"].tolist() == names["ids"].flatten().bincount().tolist()


def test_the_storage_in_the_docs_runs():
    names = run_first_listing("docs/storage.md")
    names["folder"].cleanup()
    assert (names["pool"][:3] == names["pool"][[7, 42, 3]]).all()


def test_the_first_transfer_in_the_readme_runs():
    names = run_first_listing("README.md")
    assert names["mine"].any()
    assert (names["mine"][[0, 1, 2]] == names["theirs"][[7, 42, 3]]).all()
