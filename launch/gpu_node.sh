#!/usr/bin/env bash
# One process for each GPU of this machine.
#   launch/gpu_node.sh RECIPE [flags]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

NPROC_PER_NODE=${NPROC_PER_NODE:-$(gpu_count)}

choose_recipe "${1:-}"
[[ $NPROC_PER_NODE -gt 0 ]] || fail "no GPU is visible; use launch/laptop.sh, or set NPROC_PER_NODE"
start_ranks --standalone --local-addr 127.0.0.1 --nproc_per_node "$NPROC_PER_NODE" -- "${@:2}"
