#!/usr/bin/env bash
# Does it all work on this CUDA machine, and how fast? Tests the demos, times the published presets beside the
# originals, and probes precision, the loader and several ranks. It needs pytest with xdist, but no network.
# Tables and logs go to runs/gpu_check/; --only tests, presets or probes runs a part.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

export HF_HUB_OFFLINE=1 WANDB_MODE=offline
choose_recipe flamingo
start "$INTERPRETER" "$ROOT/tests/bench/check.py" "$@"
