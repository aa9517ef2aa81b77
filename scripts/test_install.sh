#!/usr/bin/env bash
# Usage: [PYTHON=python3.12] scripts/test_install.sh [FOLDER]
# Installs the wheel, the sdist and the last commit's git URL, each into a fresh environment, and runs the demo there.
# That is three whole builds. The wheel and the sdist are kept in FOLDER.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

"$checkout/scripts/build_wheel.sh" "$work/dist"
[[ -z ${1:-} ]] || cp --recursive --no-target-directory "$work/dist" "$1"

cd "$work"
for source in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
  echo "Installing $source"
  "${PYTHON:-python3}" -m venv --clear environment
  options=(--quiet --disable-pip-version-check --no-cache-dir)
  [[ $source != git+* ]] || options+=(--config-settings cmake.define.TENSORFERRY_CUDA=OFF)  # As without a toolkit.
  environment/bin/pip install "${options[@]}" "$source"
  # It must need no variable. The loader's path is kept because containers find the CUDA driver by it.
  clean=(env --ignore-environment ${LD_LIBRARY_PATH:+"LD_LIBRARY_PATH=$LD_LIBRARY_PATH"} TENSORFERRY_BIND=127.0.0.1)
  "${clean[@]}" environment/bin/tensorferry demo
  "${clean[@]}" environment/bin/tensorferry run -- environment/bin/python -c 'import nixl; nixl.nixl_agent("installed")'
done
echo "3 passed, 0 failed"
