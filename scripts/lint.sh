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

# Most of a file's time goes into parsing the standard headers that the public ones include.
precompile_standard_headers() {
  local compiler
  compiler="$(dirname "$(realpath "$(command -v "$(best_clang_tidy)")")")/clang++"
  grep -h '^#include <[a-z_]*>' include/symmem/*.hpp src/support/*.hpp | sort -u >"$build_dir/std.hpp"
  "$compiler" -std=c++20 "${@:2}" -fpch-instantiate-templates "$build_dir/std.hpp" -o "$1"
}

# Unless they are joined, this also shows that each of the product's sources includes what it needs
# of ours. Headers are checked through the sources that include them.
run_clang_tidy() {
  local pch=$build_dir/std.pch alike=(-O2 -fPIC) own_flags='simd/level\.cpp|simd_avx|openmp'
  local arguments=(-p "$build_dir" --config-file=.clang-tidy --quiet
    --extra-arg=-Wno-unknown-warning-option ${mpi_headers:+"--extra-arg=-isystem$mpi_headers"})
  local with_pch=("${alike[@]}" -fno-sanitize=all -include-pch "$pch") status=0
  cmake -S . -B "$build_dir" --log-level=WARNING "${cmake_flags[@]}" >/dev/null || return
  precompile_standard_headers "$pch" "${alike[@]}" || return
  tidy() {
    xargs -d '\n' -n 1 -P "$jobs" "$(best_clang_tidy)" "${arguments[@]}" "$@" 2>&1 |
      sed '/^[0-9]* warnings\? generated\.$/d'
  }
  list_sources | grep -Ev "$own_flags" | tidy "${with_pch[@]/#/--extra-arg=}" || status=1
  list_sources | grep -E "$own_flags" | tidy || status=1
  return $status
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
