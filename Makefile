# Each target does its own set-up on a fresh Debian or Ubuntu.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt NOTICE $(shell find cmake compat include plugins src python -type f -not -path '*/__pycache__/*')
CXX_FILES := $(filter-out tests/released/%,$(shell find bench cmake compat examples include plugins src python tests \
  -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh'))
CONFIGURE := cmake -S . -G Ninja -DTENSORFERRY_TESTS=ON -DTENSORFERRY_CUDA_ARCHITECTURES= --log-level=WARNING \
  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
FUZZ_SECONDS ?= 600
RDMA_TESTS ?= tests/rdma $(wildcard $(addprefix tests/python/,test_conformance_* test_leases.py test_faults_* \
  test_kv_layouts.py test_overlapping_regions.py))
# Older sanitizers cannot cope with the address randomisation of recent kernels.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --config-settings build-dir=build/wheel

# With STRICT=1, a test that skips fails unless its reason is listed in .ci/allowed_skips.
STRICT ?=
allowed_skips = TEST_ALLOWED_SKIPS=$(if $(STRICT),.ci/allowed_skips/$(1).txt)

# Without a GPU the tests of VRAM run on the fake driver, which is built wherever there is a CUDA toolkit.
# On a real GPU they run one at a time, because some read its free memory.
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
fake_driver = $(if $(HAS_GPU),,LD_LIBRARY_PATH="$(CURDIR)/$(1)/fake_cuda$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}")
# The tests start many processes, each of which would compile its imports again if bytecode were not written.
# They also often wait, so three at a time fill two cores.
PYTEST := env PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q $(if $(HAS_GPU),,--numprocesses 3 --dist worksteal)

.PHONY: demo example-vllm wheel test test-cpp test-python test-fake-ucx test-sanitized test-rdma test-rdma-short \
  test-install test-aarch64 asan tsan no-unity fuzz lint lint-sources tidy format clean setup build-packages test-packages rdma-packages lint-packages
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/tensorferry demo

example-vllm: build-packages
	examples/vllm/run.sh

wheel: build-packages
	PYTHON=$(PYTHON) scripts/build_wheel.sh dist

test-install: build-packages
	PYTHON=$(PYTHON) scripts/test_install.sh

test-aarch64:
	scripts/test_aarch64.sh

# The sanitizers come last, so that CI can build them while the other tests run.
test: test-python test-fake-ucx test-rdma-short test-cpp test-sanitized

# The lock makes `make test` wait for a build that CI has begun in the same folder.
asan: SANITIZE := -DTENSORFERRY_SANITIZE=address,undefined -DTENSORFERRY_PYTHON=ON
tsan: SANITIZE := -DTENSORFERRY_SANITIZE=thread
asan tsan: .venv/installed-dev test-packages
	@mkdir -p build/$@
	flock build/$@ $(CONFIGURE) -B build/$@ $(SANITIZE) -DTENSORFERRY_STRICT_SKIPS=$(STRICT)
	flock build/$@ cmake --build build/$@

test-cpp: asan tsan
	$(FIXED_ADDRESSES) ctest --test-dir build/asan --output-on-failure
	$(FIXED_ADDRESSES) ctest --test-dir build/tsan --output-on-failure
	$(call allowed_skips,sanitized) $(BIN)/pytest -q -m cpp tests/python/test_storage_s3_faults.py

# DeepEP publishes no wheel; these are SGLang's builds of DeepEP 1.2.1, 2.1 and 2.5.
test-python: build/check/build.ninja
	@scripts/install_peer.sh $(BIN)/python build/peer 'sgl-deep-ep==0.1.0; python_version < "3.14"'
	@scripts/install_packages_apart.sh $(BIN)/python build/peer/deep_ep_v2 'sgl-deep-ep==0.1.2.post1; python_version < "3.14"' \
	  'sgl-deep-ep-v25==0.1.0rc0; python_version < "3.14"'
	if grep -q fake_cuda build/check/build.ninja; then cmake --build build/check --target fake_cuda fake_cufile fake_profiler; fi
	$(call allowed_skips,wheel) $(call fake_driver,build/check) $(PYTEST) -m 'not cpp'

# It takes only the fake driver's VRAM, also where there is a GPU.
test-fake-ucx: build/check/build.ninja
	if grep -q fake_cuda build/check/build.ninja; then cmake --build build/check --target fake_cuda; fi
	cmake --build build/check --target fake_ucx fake_libfabric
	$(call allowed_skips,wheel) LD_LIBRARY_PATH="$(CURDIR)/build/check/fake_cuda" TEST_FAKE_UCX="$(CURDIR)/build/check/fake_ucx" \
	  $(PYTEST)

test-sanitized: asan
	$(call allowed_skips,sanitized) $(call fake_driver,build/asan) $(FIXED_ADDRESSES) scripts/with_asan.sh build/asan \
	  $(PYTEST) -m 'not without_asan' $(wildcard $(addprefix tests/python/,test_conformance_* test_faults_* test_transports.py))

test-rdma: .venv/installed-dev rdma-packages
	tests/rdma/run.sh $(BIN)/python $(RDMA_TESTS)

test-rdma-short:
	@if scripts/rdma_guest/supported.sh; then $(MAKE) test-rdma RDMA_TESTS='tests/rdma -m short'; else echo "Skipping $@"; fi

# A unity build hides a missing #include. This one is only compiled and linked, so it is not optimised.
no-unity: .venv/installed-dev test-packages
	$(CONFIGURE) -B build/no-unity -DTENSORFERRY_UNITY=OFF -DTENSORFERRY_PYTHON=ON -DCMAKE_BUILD_TYPE=None
	cmake --build build/no-unity --target _core nixl_capi nccl_ep

fuzz: build-packages
	scripts/install_packages.sh clang libclang-rt-dev
	CXX=clang++ $(CONFIGURE) -B build/fuzz -DTENSORFERRY_CUDA=OFF -DTENSORFERRY_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --target tensorferry_fuzz
	mkdir -p build/fuzz/corpus
	$(FIXED_ADDRESSES) build/fuzz/tests/tensorferry_fuzz -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
	  -artifact_prefix=build/fuzz/ build/fuzz/corpus

lint: lint-sources tidy

lint-sources: .venv/installed-dev lint-packages
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/check_layers.py

tidy: build/check/build.ninja lint-packages
	run-clang-tidy -quiet -p build/check '^$(CURDIR)/(bench|compat|examples|plugins|src|python|tests|build/check/.*Unity)/' \
	  >build/check/tidy.log 2>&1 || { grep -A2 'error: ' build/check/tidy.log; exit 1; }

format: .venv/installed-dev lint-packages
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

clean:
	rm -rf build .venv

setup: build/check/build.ninja lint-packages

build-packages:
	@scripts/install_packages.sh g++ cmake ninja-build libfmt-dev libssl-dev libcurl4-openssl-dev nlohmann-json3-dev \
	  libfabric-dev liburing-dev python3-dev python3-venv

test-packages: build-packages
	@scripts/install_packages.sh libgtest-dev iproute2 etcd-server openssl pkg-config prometheus
	@scripts/install_programs.sh build/programs/minio minio-server
	@scripts/install_programs.sh build/programs/libfabric libfabric=2.6
	@scripts/install_programs.sh build/programs/kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd kustomize

rdma-packages:
	@scripts/rdma_guest/install.sh build/rdma-guest
	@scripts/install_programs.sh build/programs/ucx ucx=1.22 rdma-core

lint-packages:
	@scripts/install_packages.sh clang-format clang-tidy

$(BIN)/pip: | build-packages
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/pip
	@echo "Building and installing TensorFerry, which takes a minute or two"
	$(INSTALL) .
	@touch $@

# Compiling all of PyTorch's modules would take longer than installing them, and the tests import few.
.venv/installed-dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) --no-compile '.[dev]'
	@touch $@ .venv/installed

build/check/build.ninja: .venv/installed-dev tests/CMakeLists.txt | test-packages
	$(CONFIGURE) -B build/check -DTENSORFERRY_PYTHON=ON

include docs/docs.mk
