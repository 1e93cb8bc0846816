#!/usr/bin/env bash
# Runs every linter, even after one has failed: scripts/lint.sh BUILD_FOLDER
set -uo pipefail
cd "$(dirname "$0")/.." || exit
build=$1
folders=(include src python examples bench tests)
status=0

# check TITLE COMMAND...
check() {
  echo "== $1"
  "${@:2}" || status=1
}

# The files with this suffix that the build compiles, which leaves out CUDA's where there is no nvcc.
compiled() {
  find "${folders[@]}" -name "*.$1" | while read -r file; do
    grep -qF "/$file\"" "$build/compile_commands.json" && echo "$file"
  done
}

# for_each SUFFIX COMMAND...: runs the command on each such file, whose name replaces {}.
for_each() {
  xargs -P "$(nproc)" -I {} "${@:2}" < <(compiled "$1") 2>&1 | sed -uE '/^[0-9]+ warnings? generated/d'
}

mapfile -t sources < <(find "${folders[@]}" -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.cu' \
  -o -name '*.mm' -o -name '*.metal' -o -name metal_stdlib)
check clang-format clang-format --dry-run --Werror "${sources[@]}"
check Metal .venv/bin/python scripts/lint_metal.py src/backends/metal/kernels/*.metal tests/backends/metal/*.metal
check "ruff format" .venv/bin/ruff format --check
check "ruff check" .venv/bin/ruff check
check mypy .venv/bin/mypy
check "clang-tidy on C++" for_each cc clang-tidy --quiet -p "$build" {}

# Debian's clang-tidy can't parse CUDA 13, and none can read nvcc's flags.
if [[ -n $(compiled cu) ]] && scripts/setup.sh lint-cuda; then
  toolkit=$(dirname "$(sed -n 's/^CMAKE_CUDA_COMPILER:[A-Z]*=//p' "$build/CMakeCache.txt")")/..
  check "clang-tidy on CUDA" for_each cu .clang/bin/clang-tidy --quiet {} -- -std=c++20 \
    --sysroot=/ --gcc-install-dir="$(dirname "$(c++ -print-libgcc-file-name)")" \
    --cuda-path="$toolkit" --cuda-gpu-arch=sm_90a --cuda-host-only \
    -Iinclude -Isrc -Itests -isystem .deps/include -isystem "$toolkit/include/cccl"
else
  echo "== clang-tidy on CUDA: skipped, since it needs a CUDA build and clang-tools from conda-forge"
fi
exit $status
