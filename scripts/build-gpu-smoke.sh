#!/usr/bin/env bash
# Gathers what tests/gpu_smoke/run needs into a folder that can be copied to another machine.
# Usage: build-gpu-smoke.sh BUILD_DIR FOLDER [PYTHON_VERSION]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

build_dir="$(realpath "$1")"
folder="$(realpath -m "$2")"
version=${3:-}
cd "$(dirname "$0")/.."

if [[ ! -f $build_dir/bin/user_kernel.fatbin ]]; then
  echo "$build_dir has no GPU kernels; put nvcc on PATH, or name it in CUDACXX" >&2
  exit 1
fi

# Laid out as the wheel is.
rm -rf "$folder"
package="$folder/symmem"
mkdir -p "$package"/{bin,lib} "$folder/tests"
cp tests/gpu_smoke/run "$folder"
cp "$build_dir"/bin/{symmem,symmem_api_tests,user_kernel.fatbin} "$package/bin"
cp --dereference "$build_dir/lib/$(readlink "$build_dir/lib/libsymmem.so")" "$package/lib"
cp -r python/symmem/{*.py,torch,triton} "$package"
cp tests/python/{conftest,ranks,workers,test_arrays,test_operations,test_recipes,test_streams}.py "$folder/tests"
cp tests/python/{test_backend,test_requests,test_suspend}.py "$folder/tests"
# These find the examples and the manual as in the source.
cp --parents tests/python/{ranks,workers,test_triton,triton_checks}.py examples/python/triton_*.py \
  docs/how-to/triton.md "$folder"

[[ -n $version ]] || exit 0
python=$(find_python "$version") || exit 0
# The extensions only link to this build's library, so it needs no kernels.
extensions="$build_dir-python$version"
cmake -S . -B "$extensions" --log-level=WARNING -DCMAKE_UNITY_BUILD=ON -DSYMMEM_CUDA=OFF \
  -DSYMMEM_BUILD_{CLI,TESTS,EXAMPLES}=OFF -DSYMMEM_BUILD_PYTHON=ON -DPython_EXECUTABLE="$python" \
  -Dnanobind_DIR="$("$tools/venv/bin/python" -m nanobind --cmake_dir)" \
  -DDLPACK_INCLUDE_DIR="$(echo "$tools"/venv/lib/python*/site-packages/tvm_ffi/include)" \
  -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON
cmake --build "$extensions" --target _core _torch_ops
cp "$extensions"/python/symmem/*.so "$package"
