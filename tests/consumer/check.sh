#!/usr/bin/env bash
# Usage: check.sh BUILD_FOLDER CMAKE COMPILER LIBDIR [SANITIZERS]
# Installs a build, checks what it exports, and builds and runs the released examples against it, outside the tree.
set -euo pipefail
build=$1 cmake=$2 compiler=$3
flags="-Wall -Wextra -Wpedantic -Werror${5:+ -fsanitize=$5}"
here=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset LD_LIBRARY_PATH

"$cmake" --install "$build" --prefix "$work/first" >/dev/null
mv first prefix
lib=$work/prefix/$4

# Usage: exports_only LIBRARY PATTERN
exports_only() {
  nm --dynamic --defined-only --demangle "$lib/$1" | cut -d ' ' -f 3- >symbols
  [[ -s symbols ]] && ! grep -Ev "$2" symbols || { echo "$1 exports nothing, or the private symbols above"; exit 1; }
}
marked=$(grep -rhoP '(class|struct) TENSORFERRY_API \K\w+|^TENSORFERRY_API .*?\K\w+(?=\()' prefix/include | paste -sd '|')
exports_only libtensorferry.so "^((vtable|typeinfo|typeinfo name) for )?tensorferry::(moe::|weights::)?($marked)\b"
exports_only libtensorferry_nixl.so '^nixlAgent::~?\w+\[abi:tensorferry\]\('
exports_only tensorferry/libraries/nixl/libnixl_capi.so '^nixl_capi_'
exports_only tensorferry/libraries/nccl_ep/libnccl_ep.so.0 '^ncclEp'
ldd "$lib/tensorferry/libraries/nixl/libnixl_capi.so" >dependencies
[[ $(grep -c "libtensorferry.* => $work/prefix/" dependencies) == 2 ]] || { cat dependencies; exit 1; }
if [[ -f $build/libtensorferry_libfabric.so ]]; then
  exports_only libtensorferry_libfabric.so '^tensorferry_libfabric_open_[0-9]+$'
fi
paths=tcp
if [[ -f $build/libtensorferry_ucx.so ]]; then
  exports_only libtensorferry_ucx.so '^tensorferry_ucx_open_[0-9]+$'
  [[ -z ${TENSORFERRY_UCX_LIBRARY:-} ]] || paths=ucx
fi

cp "$here/CMakeLists.txt" "$here"/../released/*.cpp .
"$cmake" -S . -B by_cmake -DCMAKE_PREFIX_PATH="$work/prefix" -DNIXL_ROOT="$lib/tensorferry/nixl" \
  -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CXX_FLAGS="$flags" >/dev/null
"$cmake" --build by_cmake --parallel 2

mkdir by_pkg_config
for each in first_transfer:tensorferry: nixl_transfer:tensorferry-nixl:-std=c++17; do
  IFS=: read -r program package standard <<<"$each"
  options=$(PKG_CONFIG_PATH=$lib/pkgconfig pkg-config --cflags --libs "$package")
  # shellcheck disable=SC2086
  "$compiler" $standard $flags "$program.cpp" $options -Wl,-rpath,"$lib" -o "by_pkg_config/$program"
done

for program in by_{cmake,pkg_config}/{first,nixl}_transfer by_cmake/first_exchange; do "$program"; done
# The plugin must be found through the links as well.
TENSORFERRY_PATHS=$paths UCX_TLS=tcp UCX_NET_DEVICES=lo by_cmake/nixl_root
