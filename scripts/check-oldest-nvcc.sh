#!/usr/bin/env bash
# Compiles every kernel with the oldest nvcc that the build accepts, which comes from conda-forge.
# For time it stops at unoptimised PTX, and assembles only the kernel with the newest instructions.
# A build with CUDACXX set to that nvcc goes all the way.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$(dirname "$0")/.."

version=$(sed -n 's/^set(oldest_nvcc \(.*\))$/\1/p' cmake/Cuda.cmake)
scripts/setup.sh "nvcc$version"
toolkit=$tools/nvcc$version
[[ -x $toolkit/bin/nvcc ]] || exit 0 # setup.sh has said why.

ptx=$(mktemp --suffix .ptx)
trap 'rm -f "$ptx"' EXIT
for header in src/operations/*/protocol.hpp src/protocol/common.hpp; do
  family=$(sed -E 's,^src/[a-z]+/([a-z0-9_]+).*,\1,' <<<"$header")
  # It warns of variables that only a braced list uses.
  "$toolkit/bin/nvcc" -std=c++20 -w -ptx -arch=compute_90 -Xcicc -O0 -Iinclude -Isrc \
    -I"$toolkit/targets/x86_64-linux/include" -DSYMMEM_FAMILY="$family" \
    -DSYMMEM_FAMILY_HEADER="<${header#src/}>" -o "$ptx" src/exec/cuda/kernels.cu
done
"$toolkit/bin/ptxas" -arch=sm_90 --entry symmem_multicast_probe_any -o /dev/null "$ptx"
echo "nvcc $version compiles the kernels"
