#!/usr/bin/env bash
# Installs the package into a fresh environment outside the checkout, and uses it as a user would.
# Usage: check-package.sh WHEEL_OR_URL [SDIST]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

source_dir="$(realpath "$(dirname "$0")/..")"
if (($# > 1)); then
  echo "comparing $2 with the files in Git"
  diff <(tar --list --file "$2" | cut -d / -f 2- | sort) \
    <({ git -C "$source_dir" ls-files -- ':!.ci' && echo PKG-INFO; } | sort)
fi

package=$1
[[ ! -f $package ]] || package=$(realpath "$package")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv venv
export PATH="$scratch/venv/bin:$PATH"
unset PYTHONPATH
pip install --quiet --disable-pip-version-check "$package" numpy

symmem check
# The engines find their plugins, which do nothing without their variables.
python -c '
import importlib.metadata
for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    importlib.metadata.entry_points(group=group)["symmem"].load()()'
awk '/^```/ { inside = $0 == "```python"; next } inside' "$source_dir/README.md" >hello.py
symmem run -n 4 -- python hello.py

prefix=$(python -c 'import symmem; print(symmem.get_prefix())')
cmake -S "$source_dir/tests/install/cpp_project" -B outside --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$prefix"
cmake --build outside
symmem run -n 2 -- outside/program

# Torch finds the backend through its entry point. The tests' torch saves installing another.
site_packages='import site; print(site.getsitepackages()[0])'
"$tools/venv/bin/python" -c "$site_packages" >"$(python -c "$site_packages")/torch.pth"
python -c '
import torch, torch.distributed as dist
dist.init_process_group("symmem", store=dist.HashStore(), rank=0, world_size=1)
assert torch.ops.symmem.all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name) == 1
import symmem.triton'
