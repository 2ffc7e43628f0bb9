#!/usr/bin/env bash
# Writes the type stub of the built extension. Usage: write-stub.sh PYTHON BUILD_DIR FILE
set -euo pipefail
cd "$(dirname "$0")/.."

stub=$(PYTHONPATH="$2/python" "$1" -c '
import nanobind.stubgen, symmem._core
generator = nanobind.stubgen.StubGen(symmem._core, include_private=True, quiet=True)
generator.put(symmem._core)
print(generator.get())' | "$1" -m ruff check --quiet --fix --exit-zero --stdin-filename python/symmem/_core.pyi - |
  "$1" -m ruff format --stdin-filename python/symmem/_core.pyi -)
printf '# Made by `make surface`.\n%s\n' "$stub" >"$3"
