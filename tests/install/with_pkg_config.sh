#!/usr/bin/env bash
# Builds and runs the outside C++ program without CMake.
# Usage: with_pkg_config.sh LIBRARY_FOLDER VERSION OUTPUT COMPILER [FLAG...]
set -euxo pipefail

if ! command -v pkg-config; then
  echo "skipped: pkg-config is not installed"
  exit 77
fi
export PKG_CONFIG_PATH=$1/pkgconfig
pkg-config --exact-version="$2" symmem
# shellcheck disable=SC2046 # A list of flags.
"${@:4}" -std=c++20 "$(dirname "$0")/cpp_project/main.cpp" -o "$3" $(pkg-config --cflags --libs symmem)
LD_LIBRARY_PATH=$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$3"
