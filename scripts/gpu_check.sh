#!/usr/bin/env bash
# Builds, tests and times TensorFerry on a machine with a GPU, from the packages installed there and with no network.
# Usage: scripts/gpu_check.sh RESULTS_FOLDER [build] [test] [sanitize] [bench] [bench_hosts] [soak] [bench_moe]
#   [network_links] [bench_storage]
# By default it runs all. The steps that need UCX want the libucx package on PYTHONPATH, or a UCX in the system.
set -uo pipefail
results=$(realpath -m "${1:?name a folder for the results}")
shift
cd "$(dirname "$0")/.."
mkdir -p "$results"
export PYTHONPATH=$PWD/build/gpu/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OPENBLAS_NUM_THREADS=1
# Where the packages are read-only and have no bytecode, each of the tests' processes would compile its imports again.
export PYTHONPYCACHEPREFIX=$PWD/build/gpu/bytecode PYTHONDONTWRITEBYTECODE=

wait_for_all() {
  local process
  for process in "$@"; do wait "$process" || status=1; done
}

step_build() {
  python3 -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade --target build/gpu/site \
    --config-settings build-dir=build/gpu/cmake . || exit
}

step_test() {
  local parallel=() running=() not_offline='not pretrained'
  python3 -c 'import xdist' 2>/dev/null && parallel=(--numprocesses 6 --dist worksteal)
  # Those that read the GPU's free memory must have it to themselves.
  local alone='40_gib or comes_back'
  # VRAM limits the number of workers that use the GPU, so the tests that seldom do get workers of their own.
  local on_gpu='gpu or vram or chunked or pinned or cuda or gds or moe or ep_standins or ep_prefill or examples or resizing or soak'
  local selection
  for selection in "($on_gpu)" "not ($on_gpu)"; do
    # Verbose, so that the log names each failure even if the run is cut short.
    python3 -m pytest -v --tb=short "${parallel[@]}" -k "$not_offline and not ($alone) and $selection" &
    running+=($!)
  done
  wait_for_all "${running[@]}"
  python3 -m pytest -q --tb=short -k "$alone" || status=1
}

# The sanitizer runs one kernel at a time, so it gets the MoE tests in which no rank waits for a later launch.
# Without PyTorch's cache, which would hide overruns, no graph can be captured.
step_sanitize() {
  local tool running=()
  local -A tests=([memcheck]=gpu [synccheck]=gpu [racecheck]='gpu and (every_format or whole or too_small or summary or one_stream)')
  local without_waits='not (test_moe_large_groups or test_moe_rounds) or one_stream'
  for tool in "${!tests[@]}"; do
    # The library asks for fabric memory first, which the driver refuses where there is no IMEX channel.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=tensorferry \
      --report-api-errors no \
      python3 -m pytest -q --tb=short -k "${tests[$tool]} and not a_graph and ($without_waits)" \
      tests/python/test_moe_{layouts,bad_input,payloads,sums,routing,whole_calls,placement,summary,large_groups,rounds}.py \
      >"$results/$tool.txt" 2>&1 &
    running+=($!)
  done
  wait_for_all "${running[@]}"
  tail -n 3 "$results"/*check.txt
}

step_bench_moe() {
  python3 -m tensorferry bench moe --json "$results/moe.json" || status=1
  python3 bench/eager_moe.py || status=1
}

# The library loads the plugin that lies beside it, so this runs on a copy of the package with another one.
step_network_links() {
  local site=$PWD/build/gpu/site_with_copy_engine_nic toolkit
  toolkit=$(dirname "$(realpath "$(command -v nvcc)")")/..
  rm -rf "$site" && cp -r build/gpu/site "$site" &&
    c++ -std=c++20 -O2 -shared -fPIC -w -DFMT_HEADER_ONLY -Iinclude -Isrc -I"$toolkit/include" bench/copy_engine_nic.cpp \
      -L"$toolkit/lib64/stubs" -lcuda -o "$site/tensorferry/libtensorferry_ucx.so" || { status=1; return; }
  PYTHONPATH=$site TEST_COPY_ENGINE_NIC=1 python3 -m pytest -q --tb=short tests/python/test_copy_engine_nic.py || status=1
  PYTHONPATH=$site python3 bench/moe_links.py || status=1
}

step_bench() {
  local against=() bench=(python3 -m tensorferry bench --seconds 0.5)
  python3 -m pip show --quiet nixl 2>/dev/null && against=(--against nixl)
  python3 -m tensorferry demo || status=1
  "${bench[@]}" --memory vram --paths cuda_ipc --sm-budget all --json "$results/whole_gpu.json" || status=1
  "${bench[@]}" --memory vram,dram --paths cuda_ipc,shm "${against[@]}" --json "$results/one_host.json" || status=1
  "${bench[@]}" --memory pinned --paths local --json "$results/pinned.json" || status=1
  "${bench[@]}" --memory vram --paths tcp "${against[@]}" --json "$results/tcp.json" || status=1
  python3 bench/interference.py || status=1
  python3 bench/overheads.py || status=1
}

step_bench_hosts() {
  local against=() bench=(python3 -m tensorferry bench --seconds 0.5 --sizes 512,4KiB,32KiB,2MiB)
  python3 -m pip show --quiet nixl 2>/dev/null && against=(--against nixl)
  python3 bench/resharding.py || status=1
  python3 bench/priorities.py || status=1
  python3 bench/staging.py || status=1
  "${bench[@]}" --memory dram --paths ucx_tcp,ucx "${against[@]}" --json "$results/ucx.json" || status=1
  "${bench[@]}" --memory vram --paths ucx_tcp,ucx || status=1
  TENSORFERRY_CHECKSUM=1 "${bench[@]}" --memory dram --paths tcp || status=1
}

# Files go to TEST_GDS_FOLDER or the temporary folder, and objects to a MinIO on loopback if there is one on the PATH.
step_bench_storage() {
  local against=() bench=(python3 -m tensorferry bench storage --seconds 0.6 --folder "${TEST_GDS_FOLDER:-/tmp}")
  command -v fio >/dev/null && against=(fio)
  python3 -m pip show --quiet nixl 2>/dev/null && against+=(nixl)
  COLUMNS=120 "${bench[@]}" ${against:+--against "${against[*]/%/,}"} --json "$results/files.json" || status=1
  "${bench[@]}" --memory vram --ways cached,direct,gds
  command -v minio >/dev/null || return
  local data=$(mktemp -d -p /dev/shm)
  mkdir "$data/bench"
  MINIO_ROOT_USER=tester MINIO_ROOT_PASSWORD=on-loopback MINIO_UPDATE=off MINIO_BROWSER=off \
    minio server --quiet --address 127.0.0.1:19000 "$data" >/dev/null &
  local server=$!
  sleep 3
  AWS_ENDPOINT_URL=http://127.0.0.1:19000 AWS_ACCESS_KEY_ID=tester AWS_SECRET_ACCESS_KEY=on-loopback \
    "${bench[@]}" --bucket bench --memory dram,vram --against boto3 --json "$results/s3.json" || status=1
  kill $server
  wait $server
  rm -r "$data"
}

# First kills alone, where each case is a kind of memory, a path and UCX's transports. Then every fault on every path.
step_soak() {
  local case seed running=() logs=$(mktemp -d)
  for case in vram:{cuda_ipc,tcp,ucx}:all dram:{shm,tcp}:all dram:ucx:{sm,tcp}; do
    IFS=: read -r memory path transports <<<"$case"
    UCX_TLS=$transports python3 -m tensorferry bench soak --memory "$memory" --path "$path" --peers 2 >"$logs/$case" 2>&1 &
    running+=($!)
  done
  wait_for_all "${running[@]}"
  tail -n 6 "$logs"/*
  running=()
  for seed in 1 2 3 4; do
    python3 -m tensorferry bench soak --faults 2500 --peers 2 --seed $seed >"$logs/seed_$seed" 2>&1 &
    running+=($!)
  done
  wait_for_all "${running[@]}"
  tail -n 6 "$logs"/seed_*
}

if [[ -z ${TENSORFERRY_UCX_LIBRARY:-} ]] && package=$(python3 -c 'import libucx; print(libucx.__path__[0])' 2>/dev/null); then
  export TENSORFERRY_UCX_LIBRARY=$package/lib
fi

status=0
for step in ${*:-build test sanitize bench bench_hosts soak bench_moe network_links bench_storage}; do
  "step_$step" > >(tee "$results/$step.log") 2>&1
done
exit $status
