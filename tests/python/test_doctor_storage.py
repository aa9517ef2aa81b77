"""The doctor's trials of files, cuFile and S3."""

from buffers import require_gpu
from doctor_harness import NO_GPU, doctor, doctor_on
from hosts import Host, run, start_isolated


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
