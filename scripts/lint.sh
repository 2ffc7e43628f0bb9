#!/usr/bin/env bash
# Runs every linter over all code, and fails if any of them objects.
# Usage: lint.sh BUILD_DIR JOBS [CMAKE_FLAG...]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

build_dir="$(realpath -m "$1")"
jobs=$2
cmake_flags=("${@:3}")
mpi_headers=$(find_installed "include/$(uname -m)-linux-gnu/mpich" || true)
cd "$(dirname "$0")/.."

# each PATTERN... -- XARGS_ARGUMENT...: runs a command on the matching files, committed or not.
each() {
  local patterns=()
  while [[ $1 != -- ]]; do
    patterns+=("$1")
    shift
  done
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | xargs -0 -r "${@:2}"
}

run_clang_format() {
  each '*.cpp' '*.hpp' '*.cu' '*.cuh' -- clang-format --dry-run --Werror
}

# What CMake compiles, and the two programs that others do. Those borrow a neighbour's flags.
list_sources() {
  sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' "$build_dir/compile_commands.json" | sort -u
  echo tests/install/cpp_project/main.cpp
  if [[ -n $mpi_headers ]]; then printf '%s\n' bench/mpi_*.cpp; fi
}

# Not a unity build, so this also shows that each of the product's sources includes what it needs.
# Headers are checked through the sources that include them.
run_clang_tidy() {
  local arguments=(-p "$build_dir" --config-file=.clang-tidy --quiet
    --extra-arg=-Wno-unknown-warning-option ${mpi_headers:+"--extra-arg=-isystem$mpi_headers"})
  cmake -S . -B "$build_dir" --log-level=WARNING "${cmake_flags[@]}" >/dev/null || return
  list_sources | xargs -d '\n' -n 1 -P "$jobs" "$(best_clang_tidy)" "${arguments[@]}" 2>&1 |
    sed '/^[0-9]* warnings\? generated\.$/d'
}

run_ruff_format() {
  each '*.py' '*.pyi' -- "$tools/venv/bin/ruff" format --diff --quiet
}

run_ruff() {
  each '*.py' '*.pyi' -- "$tools/venv/bin/ruff" check --quiet
}

run_mypy() {
  each '*.py' ':!tests/' -- "$tools/venv/bin/mypy" --no-error-summary
}

failed=()
for linter in clang-format ruff-format ruff mypy clang-tidy; do
  echo "lint: $linter"
  "run_${linter//-/_}" || failed+=("$linter")
done
if ((${#failed[@]} > 0)); then
  echo "lint: failed: ${failed[*]}" >&2
  exit 1
fi
