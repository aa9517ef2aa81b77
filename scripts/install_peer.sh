#!/usr/bin/env bash
# Usage: install_peer.sh PYTHON FOLDER [PACKAGE ...]
# Installs the real NIXL and the other packages in FOLDER, for comparisons: apart from any environment, and without
# PyTorch.
set -euo pipefail
python=$1
folder=$2
packages=(nixl==1.5.2 nixl-cu13==1.5.2 "${@:3}")
wanted="${packages[*]} for $("$python" --version)"

[[ -f $folder/installed && $(<"$folder/installed") == "$wanted" ]] && exit 0
echo "Installing $wanted"
"$python" -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$folder" "${packages[@]}"
echo "$wanted" >"$folder/installed"
