#!/usr/bin/env bash
# From public towers to captions, against the clock: trains --preset speedrun from an empty cache of features, then
# captions the test split and scores it.
#   launch/speedrun.sh FLICKR8K [flags for training]
#   OUT_DIR  the run's folder, which must be new (default: runs/speedrun)
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

[[ $# -gt 0 && $1 != -* ]] || fail "give the folder of Flickr8k, or other captions with a test split: $0 FLICKR8K [flags]"
data=$1
run=${OUT_DIR:-runs/speedrun}
[[ ! -e $run ]] || fail "$run exists, and a resumed run's time would mean nothing; remove it, or set OUT_DIR"
choose_recipe flamingo
train=("$INTERPRETER" "$SCRIPT" --preset speedrun --train_data "$data" --out_dir "$run" "${@:2}")
[[ ${DRY_RUN:-0} == 0 ]] || start "${train[@]}"

NANORECIPES_CACHE=$(mktemp -d)
export NANORECIPES_CACHE
trap 'rm -rf "$NANORECIPES_CACHE"' EXIT

SECONDS=0
"${train[@]}"
seconds=$SECONDS
"$INTERPRETER" "$SCRIPT" --mode eval --init "$run" --train_data "$data" --val_split test --eval_samples 0 \
    --cache_features --out_dir "$run/test"

"$INTERPRETER" - "$run/test" "$seconds" <<'PYTHON'
import json
import sys

folder, seconds = sys.argv[1], int(sys.argv[2])
with open(f"{folder}/eval.json") as file:
    scores = json.load(file)
print(f"\ntest BLEU-4 {scores['caption_bleu'] / 100:.3f}, CIDEr {scores['caption_cider'] / 100:.3f}")
print(f"training took {seconds // 60} min {seconds % 60} s")
print(f"the captions are in {folder}/samples/caption.json, and some with their pictures in {folder}/samples/caption.png")
PYTHON
