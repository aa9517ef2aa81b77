#!/usr/bin/env bash
# Usage: [PYTHON=python3.12] scripts/build_wheel.sh FOLDER
# Leaves an sdist in FOLDER, and the manylinux wheel that was built from it. From Python 3.12 on, the wheel uses the
# stable ABI and serves every later Python too.
set -euo pipefail
folder=$(realpath -m "${1:?name a folder for the sdist and the wheel}")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/tools"
export PATH=$work/tools/bin:$PATH
pip install --quiet --disable-pip-version-check 'auditwheel>=6.4' build patchelf

python -m build --outdir "$work/built" --config-setting wheel.py-api=cp312 .
auditwheel repair --wheel-dir "$work/tagged" "$work"/built/*.whl
if python -m zipfile --list "$work"/tagged/*.whl | grep '^tensorferry\.libs/'; then
  echo "The wheel is not self-contained: it needed the libraries above. See the build's warnings." >&2
  exit 1
fi

mkdir -p "$folder"
cp --verbose "$work"/built/*.tar.gz "$work"/tagged/*.whl "$folder"
