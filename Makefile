# Each target does its own set-up on a fresh Debian or Ubuntu.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt NOTICE $(shell find cmake include plugins src python -type f -not -path '*/__pycache__/*')
CXX_FILES := $(shell find cmake compat examples include plugins src python tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
CONFIGURE := cmake -S . -G Ninja -DTENSORFERRY_TESTS=ON -DTENSORFERRY_CUDA_ARCHITECTURES= --log-level=WARNING \
  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
FUZZ_SECONDS ?= 600
# Older sanitizers cannot cope with the address randomisation of recent kernels.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --config-settings build-dir=build/wheel

.PHONY: demo example-vllm wheel test test-cpp test-python test-install fuzz lint format clean build-packages test-packages
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/tensorferry demo

example-vllm: build-packages
	examples/vllm/run.sh

wheel: build-packages
	PYTHON=$(PYTHON) scripts/build_wheel.sh dist

test-install: build-packages
	PYTHON=$(PYTHON) scripts/test_install.sh

test: test-cpp test-python

test-cpp: .venv/installed-dev test-packages
	$(CONFIGURE) -B build/asan -DTENSORFERRY_SANITIZE=address,undefined
	$(CONFIGURE) -B build/tsan -DTENSORFERRY_SANITIZE=thread
	set -e; for build in build/asan build/tsan; do \
	  cmake --build $$build; \
	  $(FIXED_ADDRESSES) ctest --test-dir $$build --output-on-failure; \
	done

# Without a GPU the tests of VRAM run on the fake driver, which can be built wherever there is a CUDA toolkit.
# On a real GPU they run one at a time, because some read its free memory.
# DeepEP publishes no wheel; this one is SGLang's build of DeepEP 1.2.1.
test-python: build/check/build.ninja
	@scripts/install_peer.sh $(BIN)/python build/peer 'sgl-deep-ep==0.1.0; python_version < "3.14"'
	set -e; if ! nvidia-smi -L >/dev/null 2>&1 && grep -q fake_cuda build/check/build.ninja; then \
	  cmake --build build/check --target fake_cuda fake_cufile fake_profiler; \
	  export LD_LIBRARY_PATH="$(CURDIR)/build/check/fake_cuda$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"; \
	  parallel='--numprocesses 2 --dist worksteal'; \
	fi; $(BIN)/pytest -q $$parallel

fuzz: build-packages
	scripts/install_packages.sh clang libclang-rt-dev
	CXX=clang++ $(CONFIGURE) -B build/fuzz -DTENSORFERRY_CUDA=OFF -DTENSORFERRY_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build/fuzz --target tensorferry_fuzz
	mkdir -p build/fuzz/corpus
	$(FIXED_ADDRESSES) build/fuzz/tests/tensorferry_fuzz -max_total_time=$(FUZZ_SECONDS) -timeout=10 \
	  -artifact_prefix=build/fuzz/ build/fuzz/corpus

lint: build/check/build.ninja
	scripts/install_packages.sh clang-format clang-tidy
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/check_layers.py
	run-clang-tidy -quiet -p build/check '^$(CURDIR)/(compat|examples|plugins|src|python|tests|build/check/.*Unity)/' \
	  >build/check/tidy.log 2>&1 || { grep -A2 'error: ' build/check/tidy.log; exit 1; }

format: .venv/installed-dev
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

clean:
	rm -rf build .venv

build-packages:
	@scripts/install_packages.sh g++ cmake ninja-build libfmt-dev libssl-dev libcurl4-openssl-dev nlohmann-json3-dev \
	  liburing-dev python3-dev python3-venv

test-packages: build-packages
	@scripts/install_packages.sh libgtest-dev iproute2 etcd-server openssl pkg-config prometheus
	@scripts/install_programs.sh build/programs/minio minio-server
	@scripts/install_programs.sh build/programs/kubernetes kubernetes-server=1.34 kubernetes-client=1.34 etcd kustomize

$(BIN)/pip: | build-packages
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/pip
	@echo "Building and installing TensorFerry, which takes a minute or two"
	$(INSTALL) .
	@touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/installed

build/check/build.ninja: .venv/installed-dev tests/CMakeLists.txt | test-packages
	$(CONFIGURE) -B build/check -DTENSORFERRY_PYTHON=ON
