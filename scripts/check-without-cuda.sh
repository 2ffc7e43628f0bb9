#!/usr/bin/env bash
# Builds with nvcc hidden, as on a machine without CUDA, and checks that the result works.
# Usage: check-without-cuda.sh BUILD_DIR
set -euo pipefail

build_dir="$(realpath -m "$1")"
cd "$(dirname "$0")/.."

# nvcc may share its folder with the other tools, so such a folder is mirrored without it.
IFS=: read -ra folders <<<"$PATH"
for i in "${!folders[@]}"; do
  [[ -x ${folders[i]}/nvcc ]] || continue
  mirror="$build_dir/path/$i"
  rm -rf "$mirror"
  mkdir -p "$mirror"
  ln -s "${folders[i]}"/* "$mirror"
  rm "$mirror/nvcc"
  folders[i]=$mirror
done
PATH=$(IFS=: && echo "${folders[*]}")
unset CUDACXX

make build BUILD_DIR="$build_dir"
if [[ -n $(find "$build_dir" -name '*.fatbin') ]]; then
  echo "nvcc was found all the same: $build_dir holds GPU kernels" >&2
  exit 1
fi
"$build_dir/bin/symmem" info
"$build_dir/bin/symmem" check
