#!/usr/bin/env bash
# Does it all work on this CUDA machine, and how fast? Runs the gpu tests and the benchmarks, and prints one table.
# It needs pytest, but no network. Logs go to runs/gpu_check/.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

export HF_HUB_OFFLINE=1 WANDB_MODE=offline
choose_recipe flamingo
start "$INTERPRETER" "$ROOT/tests/bench/check.py" "$@"
