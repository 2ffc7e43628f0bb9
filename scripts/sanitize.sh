#!/usr/bin/env bash
# Runs the host backend's tests under AddressSanitizer with UBSan, and under ThreadSanitizer.
# Usage: sanitize.sh BUILD_DIR [CMAKE_FLAG...]
set -euo pipefail

prefix="$(realpath -m "$1")"
flags=("${@:2}")
cd "$(dirname "$0")/.."

# Left out for their time: they have many ranks, many calls or large buffers.
slow='^(Conformance|Simd|HugeBuffers|Stress|HostResources|Pools.StayBounded|Groups.Many)'
slow+='|MostRanks|OnOneCore|DenseLayer|LentThreadsOfProcesses.Conform|UnlikeRanks.GetExact.*threads'

# check NAME COMPILER_FLAGS TESTS TARGET...: unoptimised and with clang, each of which halves the
# build's time.
check() {
  local build_dir="$prefix-$1"
  cmake -S . -B "$build_dir" -DSYMMEM_CUDA=OFF -DSYMMEM_BUILD_CLI=OFF -DSYMMEM_BUILD_EXAMPLES=OFF \
    -DSYMMEM_INSTALL=OFF -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1 \
    -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS="$2" -DSYMMEM_NARROW_SIMD=ON "${flags[@]}"
  cmake --build "$build_dir" --target "${@:4}"
  "${fixed_addresses[@]}" ctest --test-dir "$build_dir" --output-on-failure --no-tests=error \
    --progress -R "$3" -E "$slow"
}

# Older sanitizers cannot start where the kernel randomises 32 bits of an address.
fixed_addresses=(setarch "$(uname -m)" --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=(env)

# The tests' ranks end without running exit handlers, so a report must stop them at once, and
# LeakSanitizer would never see them. The soak test watches the heap instead.
export ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1

# A null pointer crashes anyway, and checking each one makes the build much slower.
check asan "-fsanitize=address,undefined -fno-sanitize=null,vptr -fno-sanitize-recover=all" \
  '/host_processes|^(Pools|HostAftermath).*/host_threads|^(Alone|Fuzz)\.' symmem_api_tests symmem_fuzz
# Threads share one mapping, so it sees races between ranks. It cannot see fences.
check tsan -fsanitize=thread '/host_threads' symmem_api_tests
