#!/bin/sh
# Runs the command if it finds a GPU. Usage: with_gpu.sh SYMMEM ARGUMENT...
set -eu
inventory=$("$1" info --json)
case $inventory in
  *'"gpus":[]'*)
    echo "skipped: this machine has no GPU"
    exit 77
    ;;
esac
exec "$@"
