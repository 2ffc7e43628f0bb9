#!/usr/bin/env bash
# Cross-compiles for aarch64 and runs under qemu-user what could differ there: the SIMD loops'
# tests and the conformance suite.
# Usage: test-aarch64.sh BUILD_DIR [CMAKE_FLAG...]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

source_dir="$(realpath "$(dirname "$0")/..")"
build_dir="$(realpath -m "$1")"
shift
configure=(cmake --log-level=WARNING --toolchain "$source_dir/cmake/toolchains/aarch64.cmake")

# The packaged GoogleTest libraries are for this machine's architecture.
googletest="$build_dir/googletest"
"${configure[@]}" -S "$(find_installed src/googletest)" -B "$googletest/build" \
  -DCMAKE_INSTALL_PREFIX="$googletest" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_MESSAGE=NEVER
cmake --build "$googletest/build" --target install

"${configure[@]}" -S "$source_dir" -B "$build_dir" -DGTest_DIR="$googletest/lib/cmake/GTest" \
  -DSYMMEM_CUDA=OFF -DSYMMEM_BUILD_EXAMPLES=OFF "$@"
cmake --build "$build_dir" --target symmem symmem_cli simd_test

qemu=(qemu-aarch64 -L "$(dirname "$(find_installed aarch64-linux-gnu/lib)")")
emulate() {
  timeout 600 "${qemu[@]}" "$build_dir/bin/$1" "${@:2}"
}

emulate simd_test --gtest_brief=1
emulate symmem check -n 3 --threads
# An emulated program cannot start another, so the shell is the launcher.
export SYMMEM_WORLD_SIZE=2 SYMMEM_JOB="aarch64-$$"
SYMMEM_RANK=1 emulate symmem check &
SYMMEM_RANK=0 emulate symmem check
wait $!
