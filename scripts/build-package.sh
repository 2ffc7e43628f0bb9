#!/usr/bin/env bash
# Builds the sdist into dist/, and the wheel from that.
# Usage: build-package.sh BUILD_DIR
set -euo pipefail
source "$(dirname "$0")/environment.sh"

build_dir="$(realpath -m "$1")"
python="$tools/venv/bin/python"
cd "$(dirname "$0")/.."

sdist=dist/$("$python" -c 'import scikit_build_core.build as it; print(it.build_sdist("dist"))' |
  tail -n 1)
rm -rf "$build_dir/sdist"
mkdir -p "$build_dir/sdist"
tar --extract --file "$sdist" --strip-components=1 --directory "$build_dir/sdist"

# The checkout's layout and CMake's name for the compiler, so that ccache knows the objects.
export CCACHE_BASEDIR="$build_dir/sdist" CXX="${CXX:-c++}"
ln -s "$tools" "$build_dir/sdist/.tools"
"$build_dir/sdist/.tools/venv/bin/python" -m pip wheel --quiet --disable-pip-version-check \
  --no-deps --no-build-isolation -C build-dir=build --wheel-dir dist "$build_dir/sdist"
