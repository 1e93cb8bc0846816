#!/usr/bin/env bash
# Runs every linter, even after one has failed: scripts/lint.sh BUILD_FOLDER
set -uo pipefail
cd "$(dirname "$0")/.." || exit
build=$1
status=0

check() {
  echo "== $1" >&2
  "$@" || status=1
}

mapfile -t sources < <(find include src tests -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.cu')
check clang-format --dry-run --Werror "${sources[@]}"
check .venv/bin/ruff format --check
check .venv/bin/ruff check
check .venv/bin/mypy
check run-clang-tidy -quiet -p "$build" "^$PWD/(src|tests)/.*\.cc$"
exit $status
