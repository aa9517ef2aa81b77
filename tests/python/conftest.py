import contextlib
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import harness
import hosts
from fake_fabric import FAKE_UCX, new_fabric
from forked_workers import forked_worker
from harness import Link, Node, packaged_ucx
from moe_harness import Lockstep, using_device
from s3_servers import Minio, MockS3
from tensorferry.cli.run import STANDINS

sys.path.insert(0, str(STANDINS))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("TENSORFERRY_", "UCX_", "FI_", "NIXL_", "ETCD", "AWS_"))]:
    del os.environ[name]
# No test may reach a cloud, or use the credentials of whoever runs it.
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:1", AWS_EC2_METADATA_SERVICE_ENDPOINT="http://127.0.0.1:1")
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull, no_proxy="127.0.0.1,localhost")
os.environ["BOTO_CONFIG"] = os.devnull
# botocore takes half a second to open a bucket, so only the tests that use the fixture `botocore` go through it.
os.environ["TENSORFERRY_BOTOCORE_PYTHON"] = "none"
os.environ["TENSORFERRY_BIND"] = "127.0.0.1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or each child that imports NumPy starts a spinning thread for each core.
# UCX's cma module probes a peer by reading over the call's own iovec, which ASan then follows to a wild address.
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    os.environ["UCX_MODULES"] = "^cma"
# The same UCX everywhere, whatever the machine has: TEST_UCX_LIBRARY, or else the one from PyPI.
if library := FAKE_UCX or os.environ.get("TEST_UCX_LIBRARY") or packaged_ucx():
    os.environ["TENSORFERRY_UCX_LIBRARY"] = library
# Likewise libfabric, which the Makefile installs from conda-forge.
os.environ["TENSORFERRY_LIBFABRIC_LIBRARY"] = (
    FAKE_UCX
    or os.environ.get("TEST_LIBFABRIC_LIBRARY")
    or str(Path(__file__).parents[2] / "build/programs/libfabric/lib")
)


def pytest_configure(config):
    config.pluginmanager.import_plugin("strict_skips")


def pytest_collection_modifyitems(config, items):
    """A process loads only one UCX and one libfabric, so a run has either the tests on the fakes or all the others."""

    def needs_fake_ucx(item):
        route = item.callspec.params.get("route") if hasattr(item, "callspec") else None
        return getattr(route, "is_on_fake_fabric", False)

    config.hook.pytest_deselected(items=[item for item in items if needs_fake_ucx(item) != bool(FAKE_UCX)])
    items[:] = [item for item in items if needs_fake_ucx(item) == bool(FAKE_UCX)]


@pytest.fixture(autouse=True)
def fabric():
    """Around every test on the fake UCX, and otherwise None."""
    with new_fabric() if FAKE_UCX else contextlib.nullcontext() as made:
        yield made
    assert made is None or made.misuses == 0, "UCX or libfabric was misused; see the standard error"


@pytest.fixture(autouse=True)
def own_module_path(monkeypatch):
    """A benchmark that runs in this process takes the stand-ins off the path, which later tests' workers inherit."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_node(cleanup):
    """Makes agents in this process, which are closed after the test."""

    def make(name, **options):
        node = Node(name, options)
        cleanup.callback(node.close)
        return node

    return make


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def botocore(monkeypatch):
    """For agents that are made after it."""
    pytest.importorskip("botocore", "1.36")
    monkeypatch.delenv("TENSORFERRY_BOTOCORE_PYTHON")


@pytest.fixture
def aws_home(mock_s3, monkeypatch, tmp_path):
    """An empty ~/.aws, in an environment where every service of AWS is the mock."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock_s3.url)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"{mock_s3.url}/imds/")
    monkeypatch.setenv("https_proxy", mock_s3.url)
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


@pytest.fixture
def mock_s3():
    with MockS3() as server:
        yield server


@pytest.fixture
def connect(cleanup):
    return lambda *arguments, **options: Link(cleanup, *arguments, **options)


@pytest.fixture
def forked_peers(monkeypatch):
    """Makes peers and hosts start sooner. A test that needs its killed peer to remain as a zombie must do without."""
    for module in (harness, hosts):
        monkeypatch.setattr(module, "Worker", forked_worker)


@pytest.fixture(params=["cpu", "gpu"])
def device(request, cleanup):
    """Where MoE ranks run."""
    return cleanup.enter_context(using_device(request.param))


@pytest.fixture
def lockstep(device, cleanup):
    return lambda *arguments, **options: Lockstep(cleanup, device(), *arguments, **options)


@pytest.fixture
def with_send_buffers(lockstep):
    return lambda shape, **options: lockstep(shape, moe_send_buffer_mib=1, **options)
