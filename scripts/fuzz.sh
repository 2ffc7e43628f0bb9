#!/usr/bin/env bash
# Runs libFuzzer on what the library parses.
# Usage: fuzz.sh BUILD_DIR SECONDS
set -euo pipefail

build_dir="$(realpath -m "$1")"
cd "$(dirname "$0")/.."

cmake -S . -B "$build_dir" --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_UNITY_BUILD=ON \
  -DSYMMEM_CUDA=OFF -DSYMMEM_BUILD_CLI=OFF -DCMAKE_BUILD_TYPE=Debug \
  -DCMAKE_CXX_FLAGS="-O1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
cmake --build "$build_dir" --target symmem_fuzz symmem_libfuzzer
"$build_dir/bin/symmem_fuzz" "$build_dir/corpus"
"$build_dir/bin/symmem_libfuzzer" -max_total_time="$2" -max_len=512 -artifact_prefix="$build_dir/" \
  "$build_dir/corpus"
