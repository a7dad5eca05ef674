#!/usr/bin/env bash
# Make .venv, install, and run a recipe: its demo, unless the flags name something else.
#   launch/quickstart.sh [recipe] [flags]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

recipe=flamingo
if [[ $# -gt 0 && $1 != -* ]]; then
    recipe=$1
    shift
fi
name=${recipe#train_}
scripts=("$ROOT/train_${name%.py}"*.py)
if [[ ${#scripts[@]} -ne 1 || ! -f ${scripts[0]} ]]; then
    known=$(cd "$ROOT" && for script in train_*.py; do basename "${script#train_}" .py; done | xargs)
    echo "error: there is no recipe '$recipe'; choose from: $known" >&2
    exit 1
fi

install_once demo --editable "${ROOT}[plot]"
exec "$VENV/bin/python" "${scripts[0]}" "$@"
