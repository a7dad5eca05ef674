#!/usr/bin/env bash
# One process, on the CPU or on an Apple GPU.
#   launch/laptop.sh RECIPE [flags]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

export PYTORCH_ENABLE_MPS_FALLBACK=1 # what Apple's GPU lacks runs on the CPU

choose_recipe "${1:-}"
start "$INTERPRETER" "$SCRIPT" "${@:2}"
