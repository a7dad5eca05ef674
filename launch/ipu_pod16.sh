#!/usr/bin/env bash
# A POD16: one process drives four replicas of four IPUs. Only the MAE recipe runs on IPUs.
#   launch/ipu_pod16.sh mae --data_path imagenet/ [flags]
# First source the Poplar SDK's `enable` script and activate the environment that has its poptorch wheel.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

SDK_PYTHON=${SDK_PYTHON:-python3}
PRESET=${PRESET:-vit_base_pod16} # or vit_base_finetune
export IPUOF_VIPU_API_HOST=${IPUOF_VIPU_API_HOST:-localhost}
export IPUOF_VIPU_API_PARTITION_ID=${IPUOF_VIPU_API_PARTITION_ID:-pod16}
export POPLAR_ENGINE_OPTIONS=${POPLAR_ENGINE_OPTIONS:-'{"opt.enableMultiAccessCopies": "false"}'}

choose_recipe "${1:-}"
start "$SDK_PYTHON" "$SCRIPT" --device ipu --preset "$PRESET" "${@:2}"
