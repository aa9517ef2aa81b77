#!/usr/bin/env bash
# Usage: install_programs.sh FOLDER PACKAGE...
# Installs conda-forge's packages in FOLDER, for servers that Debian lacks. The tests that need them skip without.
set -euo pipefail
folder=$1
shift

[[ -f $folder/installed && $(<"$folder/installed") == "$*" ]] && exit 0
installer=$(command -v micromamba || command -v mamba || command -v conda || true)
if [[ -z $installer ]]; then
  echo "Install micromamba to run the tests that need: $*" >&2
  exit 0
fi
echo "Installing $*"
rm -rf "$folder"
"$installer" create --quiet --yes --prefix "$(realpath -m "$folder")" --override-channels --channel conda-forge "$@" >/dev/null
echo "$*" >"$folder/installed"
