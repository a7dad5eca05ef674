#!/usr/bin/env bash
# Several machines without a scheduler. Run it on each, with its own NODE_RANK and an --out_dir that all of them see.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/nodes.sh RECIPE [flags]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

NNODES=${NNODES:-1}
NODE_RANK=${NODE_RANK:-0}
NPROC_PER_NODE=${NPROC_PER_NODE:-$(gpu_count)}
MASTER_ADDR=${MASTER_ADDR:-} # the machine whose NODE_RANK is 0
MASTER_PORT=${MASTER_PORT:-29500}

choose_recipe "${1:-}"
[[ -n $MASTER_ADDR || $NNODES -eq 1 ]] || fail "set MASTER_ADDR to the machine whose NODE_RANK is 0"
start_ranks --nnodes "$NNODES" --node_rank "$NODE_RANK" --nproc_per_node "$((NPROC_PER_NODE > 0 ? NPROC_PER_NODE : 1))" \
    --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "$MASTER_PORT" -- "${@:2}"
