#!/usr/bin/env bash
# Prints the type stub of the built extension. Usage: write-stub.sh PYTHON BUILD_DIR
set -euo pipefail
cd "$(dirname "$0")/.."

echo "# Made by scripts/write-stub.sh."
PYTHONPATH="$2/python" "$1" -c '
import nanobind.stubgen, symmem._core
generator = nanobind.stubgen.StubGen(symmem._core, quiet=True)
generator.put(symmem._core)
print(generator.get())' | "$1" -m ruff check --quiet --fix --exit-zero --stdin-filename python/symmem/_core.pyi - |
  "$1" -m ruff format --stdin-filename python/symmem/_core.pyi -
