#!/usr/bin/env bash
# Compiles and runs the README's C++ program with the README's own commands.
# Usage: follow_readme.sh BUILD_DIR SCRATCH
set -euo pipefail

source_dir="$(realpath "$(dirname "$0")/../..")"
mkdir -p "$2"
cd "$2"
ln -sfn "$source_dir/include" include
ln -sfn "$1" build

sed -n '/^```cpp$/,/^```$/ { /^```/!p }' "$source_dir/README.md" >hello.cpp
sed -n '/^c++ /,/^```$/ { /^```/!p }' "$source_dir/README.md" >commands.sh
diff <(bash -e commands.sh | sort) <(printf 'rank %d has 168\n' 0 1 2 3)
