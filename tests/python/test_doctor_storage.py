"""The doctor's trials of files, cuFile and S3."""

import re

import pytest

from buffers import require_gpu
from doctor_harness import NO_GPU, doctor, doctor_on
from hosts import Host, run, start_isolated
from s3_servers import KEYS, error


def test_a_file_is_tried_in_the_named_folder_and_removed(tmp_path):
    require_gpu()
    visit = doctor("--json", "--require", "file", "--folder", tmp_path, TENSORFERRY_PATHS="tcp")
    assert visit.status == 0
    assert visit.paths["file"]["detail"].startswith(f"carries DRAM and VRAM in {tmp_path}, ")
    assert list(tmp_path.iterdir()) == []


def test_what_storage_lacks_is_named(tmp_path):
    visit = doctor("--require", "file,gds,s3", "--folder", tmp_path / "missing", **NO_GPU)
    assert visit.status == 1
    for cause in ("No such file or directory. Name a writable folder", "there is no GPU", "no bucket is named"):
        assert cause in visit.errors
    assert "TENSORFERRY_PATHS leaves out file" in doctor("--require", "file", TENSORFERRY_PATHS="tcp,s3").errors


def test_a_list_of_storage_paths_alone_leaves_local():
    visit = doctor("--json", "--require", "local,shm,file", TENSORFERRY_PATHS="S3", **NO_GPU)
    assert visit.statuses == {"local": "ok", "shm": "skipped", "file": "skipped"}


def mount(node, options, folder):
    run(f"mount {options} none {folder}")


def test_a_full_disk_fails_and_one_without_direct_io_warns(cleanup, tmp_path):
    host = start_isolated(cleanup, Host, None)
    host.call("apply", mount, "-t tmpfs -o size=1M", tmp_path)
    full = doctor_on(host, "--require", "file", "--folder", tmp_path, **NO_GPU)
    assert full.status == 1
    assert "No space left on device" in full.errors
    host.call("apply", mount, "-t ramfs", tmp_path)
    for strict in ("0", "1"):
        cached = doctor_on(host, "--require", "file", "--folder", tmp_path, TENSORFERRY_STRICT=strict, **NO_GPU)
        assert cached.status == 0
        assert "but only through the page cache" in cached.output


@pytest.mark.parametrize(
    ("mode", "folder", "paths", "verdict"),
    [
        ("direct", "kv", "", "ok: .*cuFile is direct ->"),
        ("auto", "kv", "", "warning: .*may stage"),
        ("compatibility", "kv", "", "failed: cuFile works only in compatibility mode"),
        ("compatibility", "kv", "gds", "warning: .*cuFile is in compatibility mode"),
        ("direct", "refused.kv", "", "failed: .*cuFile refuses the file.* -> Name a folder on a file system that"),
    ],
)
def test_gds_names_the_mode_of_cufile(tmp_path, mode, folder, paths, verdict):
    if require_gpu().name != "Fake GPU":
        pytest.skip("needs the fake cuFile")
    (folder := tmp_path / folder).mkdir()
    visit = doctor("--json", "--require", "gds", "--folder", folder, FAKE_CUFILE=mode, TENSORFERRY_PATHS=paths)
    assert re.match(verdict, visit.about("gds"))
    assert (visit.status, list(folder.iterdir())) == (verdict.startswith("failed"), [])


@pytest.fixture
def aws(mock_s3):
    keys = {"AWS_ACCESS_KEY_ID": KEYS["access_key"], "AWS_SECRET_ACCESS_KEY": KEYS["secret_key"]}
    return {"AWS_ENDPOINT_URL": mock_s3.url, **keys, **NO_GPU}


def test_s3_is_touched_only_in_a_named_bucket_and_left_as_it_was(mock_s3, aws):
    assert doctor("--json", TENSORFERRY_PATHS="s3,local", **aws).statuses["s3"] == "skipped"
    assert mock_s3.requests == []
    visit = doctor("--json", "--require", "s3", "--bucket", "S3://bucket/kv/", **aws)
    assert (visit.status, visit.statuses, mock_s3.objects) == (0, {"s3": "ok"}, {})
    (key,) = {request.key for request in mock_s3.requests}
    assert key.startswith("kv/tensorferry-doctor-")


@pytest.mark.parametrize(
    ("refused", "verdict", "objects_left"),
    [("put", "failed: .*AccessDenied", 0), ("get", "failed: .*AccessDenied", 0), ("delete", "warning: .*be left", 1)],
)
def test_missing_rights_in_the_bucket_are_named(mock_s3, aws, refused, verdict, objects_left):
    mock_s3.fault = lambda request, honest: error(403, "AccessDenied") if request.action == refused else None
    visit = doctor("--json", "--require", "s3", "--bucket", "bucket", **aws)
    assert re.match(verdict, visit.about("s3"))
    assert len(mock_s3.objects) == objects_left
