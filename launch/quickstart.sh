#!/usr/bin/env bash
# Make .venv, install, and run a recipe: its demo, unless the flags name something else.
#   launch/quickstart.sh [recipe] [flags]
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"

[[ $# -gt 0 && $1 != -* ]] || set -- flamingo "$@"
choose_recipe "$1"
[[ ${DRY_RUN:-0} != 0 ]] || install_once demo --editable "${ROOT}[plot]"
start "$VENV/bin/python" "$SCRIPT" "${@:2}"
