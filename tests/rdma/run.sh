#!/usr/bin/env bash
# Usage: run.sh PYTHON PYTEST_ARGUMENT...
# Runs pytest in the RDMA guest, from the repository's root, after `make rdma-packages`.
set -euo pipefail
python=$1 ucx=$PWD/build/programs/ucx/lib
shift
if [[ ! -f $ucx/libucp.so.0 ]]; then
  echo "The RDMA tests need conda-forge's UCX: install micromamba, and run make rdma-packages" >&2
  exit 1
fi

# The emulated CPU is slow to compile and to import, so it gets bytecode and only the plugin that it needs.
# Collecting a file of tests writes the bytecode of the packages that they import.
"$python" -m compileall -q tests/rdma tests/python
PYTHONDONTWRITEBYTECODE= "$python" -m pytest -p no:cacheprovider --collect-only tests/python/test_leases.py >/dev/null
exec scripts/rdma_guest/run.sh build/rdma-guest env \
  PYTHONPATH="$PWD/tests/rdma:$PWD/tests/python${PYTHONPATH:+:$PYTHONPATH}" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
  TENSORFERRY_UCX_LIBRARY="$ucx" TEST_UCX_LIBRARY="$ucx" OPENBLAS_NUM_THREADS=1 \
  "$python" -m pytest -p pytest_timeout -p on_verbs -p no:cacheprovider --timeout 900 --verbose "$@"
