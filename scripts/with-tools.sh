#!/usr/bin/env bash
# Runs a command with what setup.sh has put in .tools/, and with ccache if this machine has it.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

if has ccache; then
  export CMAKE_CXX_COMPILER_LAUNCHER="${CMAKE_CXX_COMPILER_LAUNCHER-ccache}"
fi
exec "$@"
